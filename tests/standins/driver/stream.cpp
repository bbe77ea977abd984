// Streams and events. Work runs only once the host asks about something that depends on it.
#include <unistd.h>

#include <algorithm>

#include "driver.h"

using namespace standin;

struct CUevent_st {
    CUcontext context = nullptr;
    Mark mark;
    bool was_queried = false;
};

namespace {

bool is_reached(const Mark& mark) { return !mark.stream || mark.stream->done >= mark.position; }

Mark push(CUstream stream, Mark after, Work work) {
    stream->pending.push_back({std::move(after), std::move(work)});
    return {live<CUstream_st>()[stream], stream->end()};
}

bool advance(const Mark& mark) {
    while (!is_reached(mark)) {
        CUstream_st& stream = *mark.stream;
        const auto can_run = [&] { return !stream.context->sticky && !stream.context->is_hung; };
        const CUstream_st::Operation& next = stream.pending.front();
        if (!advance(next.after) || !can_run()) return false;
        if (next.work && !next.work()) return false;
        stream.pending.pop_front();
        stream.done++;
    }
    return true;
}

// Runs, ahead of the stream's own work, whatever that will wait for.
void hurry_others(const Mark& mark) {
    std::vector<Mark> awaited;
    for (uint64_t nth = 0; mark.stream->done + nth < mark.position; nth++) {
        const Mark& after = mark.stream->pending[nth].after;
        if (after.stream && after.stream != mark.stream) awaited.push_back(after);
    }
    for (const Mark& other : awaited) advance(other);
}

bool are_on_device(CUcontext context, const std::vector<Span>& spans) {
    return std::all_of(spans.begin(), spans.end(),
                       [&](Span span) { return is_on_device(context->ordinal, span); });
}

CUresult check_stream(const char* call, CUstream stream) {
    if (is_ours(stream)) return CUDA_SUCCESS;
    complain(call, stream ? "no such stream in this context" : "the default stream is not played");
    return CUDA_ERROR_INVALID_HANDLE;
}

}  // namespace

// Other streams run as late as they may, which exposes a read that does not wait for its write,
// or as early, which exposes a write that does not wait for a read. The choice is pseudo-random, as
// taking turns could fall in step with the caller's loop.
bool standin::demand(const Mark& mark) {
    static unsigned seed = 0;
    if (is_reached(mark)) return true;
    if (rand_r(&seed) % 2) hurry_others(mark);
    return advance(mark);
}

CUresult standin::synchronize(const char* call) {
    Lock held = lock();
    TRY(check_outside_capture(call));
    const CUcontext context = current_context();
    // Newest first, lest the order of creation stand in for a missing wait.
    std::vector<Mark> ends;
    for (const auto& stream : context->streams) ends.insert(ends.begin(), {stream, stream->end()});
    while (true) {
        take_device_faults(context);
        bool is_idle = !context->is_hung;
        for (const Mark& end : ends) is_idle &= demand(end);
        if (is_idle || context->sticky) return context->sticky;
        held.unlock();
        usleep(500);
        held.lock();
    }
}

CUresult standin::enqueue(const char* call, CUstream stream, std::vector<Span> touched,
                          std::function<void()> work) {
    const auto held = lock();
    TRY(check_context(call));
    TRY(check_stream(call, stream));
    const CUcontext context = stream->context;
    if (!are_on_device(context, touched)) {
        complain(call, "a buffer is not within one allocation of this device");
        return CUDA_ERROR_INVALID_VALUE;
    }
    auto checked = [=, touched = std::move(touched), work = std::move(work)] {
        if (are_on_device(context, touched)) return work();
        lose(context, CUDA_ERROR_ILLEGAL_ADDRESS, call, "a buffer was freed before the work ran");
    };
    if (stream->capture) {
        if (stream->capture->is_spoilt) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
        stream->capture->nodes.push_back(std::move(checked));
    } else {
        push(stream, {}, [checked = std::move(checked)] { return checked(), true; });
        stream->last_compute = stream->end();
    }
    return CUDA_SUCCESS;
}

bool standin::can_communicate_on(int device, CUstream stream) {
    const auto held = lock();
    return live<CUstream_st>().count(stream) && stream->context->ordinal == device &&
           !stream->capture;
}

void standin::enqueue_communication(CUstream stream, Mark& last, Work work) {
    const auto held = lock();
    const Mark awaited = std::move(stream->last_wait);
    if (awaited.stream &&
        awaited.stream->last_compute > std::max(awaited.position, awaited.stream->done)) {
        count(Counter::overlaps);
    }
    last = push(stream, last, std::move(work));
}

CUresult cuStreamCreate(CUstream* created, unsigned flags) {
    ENTER();
    REQUIRE(flags <= CU_STREAM_NON_BLOCKING, CUDA_ERROR_INVALID_VALUE, "unknown flags");
    const auto stream = std::make_shared<CUstream_st>();
    stream->context = current_context();
    auto& streams = stream->context->streams;
    const auto is_over = [](const auto& old) { return old->is_destroyed && old->pending.empty(); };
    streams.erase(std::remove_if(streams.begin(), streams.end(), is_over), streams.end());
    streams.push_back(stream);
    *created = make_live(stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy_v2(CUstream stream) {
    ENTER();
    TRY(check_stream(__func__, stream));
    REQUIRE(!stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the stream is capturing");
    stream->is_destroyed = true;
    stream->last_wait = {};
    live<CUstream_st>().erase(stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    ENTER();
    TRY(check_stream(__func__, stream));
    REQUIRE(is_ours(event), CUDA_ERROR_INVALID_HANDLE, "no such event in this context");
    REQUIRE(flags == 0, CUDA_ERROR_NOT_SUPPORTED, "flags are not played");
    if (stream->capture) stream->capture->is_spoilt = true;
    REQUIRE(!stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION, "the stream is capturing");
    push(stream, event->mark, nullptr);
    stream->last_wait = event->mark;
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* created, unsigned) {
    ENTER();
    *created = make_live(std::make_shared<CUevent_st>());
    (*created)->context = current_context();
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy_v2(CUevent event) {
    ENTER();
    REQUIRE(is_ours(event), CUDA_ERROR_INVALID_HANDLE, "no such event in this context");
    live<CUevent_st>().erase(event);
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    ENTER();
    TRY(check_stream(__func__, stream));
    REQUIRE(is_ours(event), CUDA_ERROR_INVALID_HANDLE, "no such event in this context");
    if (stream->capture) stream->capture->is_spoilt = true;
    REQUIRE(!stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
            "events in a capture are not played; a replay would not record them");
    event->mark = push(stream, {}, nullptr);
    event->was_queried = false;
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
    ENTER();
    TRY(check_outside_capture(__func__));
    REQUIRE(is_ours(event), CUDA_ERROR_INVALID_HANDLE, "no such event in this context");
    take_device_faults(event->context);
    if (event->was_queried) demand(event->mark);
    event->was_queried = true;
    TRY(event->context->sticky);
    return is_reached(event->mark) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}
