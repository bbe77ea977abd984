// Capture of one stream in thread-local mode, and replay.
#include "driver.h"

using namespace standin;

struct CUgraphExec_st {
    CUcontext context;
    std::shared_ptr<const CUgraph_st> graph;
};

namespace {

thread_local CUstream capturing = nullptr;

}  // namespace

CUresult standin::check_outside_capture(const char* call) {
    const auto held = lock();
    TRY(check_context(call));
    if (!capturing) return CUDA_SUCCESS;
    capturing->capture->is_spoilt = true;
    complain(call, "not allowed while this thread is capturing");
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

CUresult cuStreamBeginCapture_v2(CUstream stream, CUstreamCaptureMode mode) {
    ENTER();
    REQUIRE(is_ours(stream), CUDA_ERROR_INVALID_HANDLE, "no such stream in this context");
    REQUIRE(mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, CUDA_ERROR_NOT_SUPPORTED,
            "only thread-local capture is played");
    REQUIRE(!capturing && !stream->capture, CUDA_ERROR_ILLEGAL_STATE, "already capturing");
    stream->capture = std::make_shared<CUgraph_st>();
    stream->capture->context = stream->context;
    capturing = stream;
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
    *graph = nullptr;
    ENTER();
    REQUIRE(is_ours(stream), CUDA_ERROR_INVALID_HANDLE, "no such stream in this context");
    REQUIRE(stream->capture, CUDA_ERROR_ILLEGAL_STATE, "the stream is not capturing");
    REQUIRE(stream == capturing, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, "another thread began it");
    capturing = nullptr;
    const auto captured = std::move(stream->capture);
    if (captured->is_spoilt) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    *graph = make_live(captured);
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* created, CUgraph graph,
                                     unsigned long long flags) {
    ENTER();
    REQUIRE(is_ours(graph), CUDA_ERROR_INVALID_VALUE, "no such graph in this context");
    REQUIRE(flags == 0, CUDA_ERROR_NOT_SUPPORTED, "flags are not played");
    const CUgraphExec_st executable = {graph->context, live<CUgraph_st>()[graph]};
    *created = make_live(std::make_shared<CUgraphExec_st>(executable));
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    ENTER();
    REQUIRE(is_ours(executable), CUDA_ERROR_INVALID_VALUE, "no such graph in this context");
    if (capturing && stream == capturing) return check_outside_capture(__func__);
    count(Counter::graph_launches);
    return enqueue(__func__, stream, {}, [graph = executable->graph] {
        for (const auto& node : graph->nodes) {
            if (!graph->context->sticky) node();
        }
    });
}

CUresult cuGraphDestroy(CUgraph graph) {
    ENTER();
    REQUIRE(is_ours(graph), CUDA_ERROR_INVALID_VALUE, "no such graph in this context");
    live<CUgraph_st>().erase(graph);
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    ENTER();
    REQUIRE(is_ours(executable), CUDA_ERROR_INVALID_VALUE, "no such graph in this context");
    live<CUgraphExec_st>().erase(executable);
    return CUDA_SUCCESS;
}
