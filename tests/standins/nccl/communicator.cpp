// NCCL: non-blocking communicators and groups.
#include <sys/random.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <utility>

#include "exchange.h"
#include "standin.h"

using namespace standin;

namespace {

struct Group {
    ncclComm_t communicator = nullptr;
    CUstream stream = nullptr;
    std::vector<Operation> operations;
    ncclResult_t error = ncclSuccess;
};

}  // namespace

struct ncclComm {
    Member self;
    // Null once aborted.
    std::unique_ptr<Mesh> mesh;
    bool is_mute = false;
    // A peer has let go, so every group ends at once.
    bool is_spoilt = false;
    // Groups that are on their stream, and have not delivered.
    int unfinished = 0;
    ncclResult_t state = ncclInProgress;
    bool was_polled = false;
    // Ended, but not yet on its stream.
    Group ended;
    // A communicator's groups run in order, whatever their streams.
    Mark last;
};

namespace {

constexpr char ID_PREFIX[] = "standin-nccl-";

auto& communicators = *new std::map<ncclComm_t, std::shared_ptr<ncclComm>>;
thread_local int group_depth = 0;
thread_local Group open_group;

int own_version() { return setting("STANDIN_NCCL_VERSION", NCCL_VERSION_CODE); }

size_t size_of(ncclDataType_t type) {
    switch (type) {
        case ncclInt8:
        case ncclUint8: return 1;
        case ncclFloat16:
        case ncclBfloat16: return 2;
        case ncclInt32:
        case ncclUint32:
        case ncclFloat32: return 4;
        case ncclInt64:
        case ncclUint64:
        case ncclFloat64: return 8;
        default: return 0;
    }
}

bool are_in_bounds(const Member& self, const std::vector<Operation>& operations) {
    for (const Operation& operation : operations) {
        if (!is_on_device(self.device, {operation.from, operation.read_size()}) ||
            !is_on_device(self.device, {operation.to, operation.written_size(self.ranks)})) {
            return false;
        }
    }
    return true;
}

ncclResult_t connect(ncclComm& communicator) {
    const Progress progress = communicator.mesh->connect();
    if (progress == Progress::waiting) return ncclInProgress;
    REQUIRE(progress == Progress::done, ncclInvalidUsage, "the ranks disagree on who they are");
    const char* sharing = getenv("NCCL_MULTI_RANK_GPU_ENABLE");
    if (sharing && strcmp(sharing, "1") == 0 && own_version() >= NCCL_VERSION(2, 30, 0)) {
        return ncclSuccess;
    }
    for (const Member& one : communicator.mesh->members) {
        for (const Member& other : communicator.mesh->members) {
            REQUIRE(one.rank == other.rank || one.device != other.device || one.host != other.host,
                    ncclInvalidUsage, "two ranks share a device");
        }
    }
    return ncclSuccess;
}

ncclResult_t launch(const std::shared_ptr<ncclComm>& communicator) {
    const Group group = std::exchange(communicator->ended, {});
    REQUIRE(can_communicate_on(communicator->self.device, group.stream) &&
                are_in_bounds(communicator->self, group.operations),
            ncclUnhandledCudaError, "the stream or a buffer went while the group was in progress");
    if (take_fault("nccl-breaks", communicator->self.device)) {
        communicator->mesh->let_go();
        return ncclSystemError;
    }
    const auto exchange = std::make_shared<Exchange>(*communicator->mesh, group.operations);
    communicator->unfinished++;
    enqueue_communication(group.stream, communicator->last, [=, has_failed = false]() mutable {
        if (!communicator->mesh) return exchange->spoil(), true;
        if (communicator->is_mute || has_failed) return false;
        if (communicator->is_spoilt) return exchange->spoil(), true;
        const Progress progress = exchange->advance();
        if (progress != Progress::done && communicator->mesh->is_let_go()) {
            communicator->is_spoilt = true;
            return exchange->spoil(), true;
        }
        if (progress == Progress::refused) {
            complain("NCCL", "a peer posted another operation, type or count");
            communicator->state = ncclInvalidUsage;
            has_failed = true;
        }
        if (progress == Progress::done) communicator->unfinished--;
        return progress == Progress::done;
    });
    return ncclSuccess;
}

ncclResult_t check_ready(ncclComm_t communicator) {
    REQUIRE(communicators.count(communicator), ncclInvalidArgument, "no such communicator");
    if (communicator->state == ncclInProgress) {
        complain("NCCL", "an operation was issued before the last one had reported success");
        communicator->state = ncclInvalidArgument;
    }
    return communicator->state;
}

ncclResult_t add_to_group(const Operation& operation, ncclComm_t communicator, CUstream stream) {
    if (const ncclResult_t error = check_ready(communicator)) return error;
    if (check_outside_capture("NCCL")) return ncclUnhandledCudaError;
    const Member& self = communicator->self;
    REQUIRE(can_communicate_on(self.device, stream), ncclInvalidUsage,
            "the stream is not this device's, or is capturing");
    REQUIRE(size_of(operation.type) && operation.peer >= 0 && operation.peer < self.ranks,
            ncclInvalidArgument, "no such type or peer");
    REQUIRE(are_in_bounds(self, {operation}), ncclInvalidArgument,
            "a buffer is not within one allocation of this device");
    const uintptr_t from = uintptr_t(operation.from), to = uintptr_t(operation.to);
    const size_t own_part =
        operation.kind == Operation::ALL_GATHER ? self.rank * operation.size : 0;
    REQUIRE(from == to + own_part || from + operation.read_size() <= to ||
                to + operation.written_size(self.ranks) <= from,
            ncclInvalidArgument, "the buffers overlap, but not as those in place do");
    REQUIRE(open_group.operations.empty() ||
                (open_group.communicator == communicator && open_group.stream == stream),
            ncclInvalidUsage, "only groups on one communicator and one stream are played");
    open_group.communicator = communicator;
    open_group.stream = stream;
    open_group.operations.push_back(operation);
    return ncclSuccess;
}

// An operation outside a group is a group of its own.
ncclResult_t post(const Operation& operation, ncclComm_t communicator, CUstream stream) {
    const auto held = lock();
    ncclGroupStart();
    const ncclResult_t error = add_to_group(operation, communicator, stream);
    if (error) open_group.error = error;
    const ncclResult_t ended = ncclGroupEnd();
    return error ? error : ended;
}

}  // namespace

ncclResult_t ncclGetVersion(int* version) {
    *version = own_version();
    return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
    switch (result) {
        case ncclSuccess: return "no error";
        case ncclUnhandledCudaError: return "unhandled cuda error";
        case ncclSystemError: return "unhandled system error";
        case ncclInvalidArgument: return "invalid argument";
        case ncclInvalidUsage: return "invalid usage";
        case ncclInProgress: return "operation in progress";
        default: return "unknown result code";
    }
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
    unsigned long long random;
    if (getrandom(&random, sizeof random, 0) != sizeof random) return ncclSystemError;
    // The last byte shows whether the caller carried all of them.
    *id = {};
    snprintf(id->internal, sizeof id->internal, "%s%016llx", ID_PREFIX, random);
    id->internal[NCCL_UNIQUE_ID_BYTES - 1] = 1;
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* created, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
    const auto held = lock();
    *created = nullptr;
    if (check_outside_capture(__func__)) return ncclUnhandledCudaError;
    REQUIRE(rank >= 0 && rank < ranks, ncclInvalidArgument, "no such rank");
    REQUIRE(strncmp(id.internal, ID_PREFIX, strlen(ID_PREFIX)) == 0 &&
                std::exchange(id.internal[NCCL_UNIQUE_ID_BYTES - 1], 0) == 1,
            ncclInvalidArgument, "the id is not from ncclGetUniqueId");
    REQUIRE(config && config->magic == NCCL_API_MAGIC &&
                config->version >= NCCL_VERSION(2, 17, 0) &&
                config->size >= offsetof(ncclConfig_t, splitShare) + sizeof config->splitShare,
            ncclInvalidArgument, "the configuration has a bad magic, version or size");
    REQUIRE(config->blocking == 0, ncclInvalidUsage, "only non-blocking communicators are played");
    for (const int limit : {config->minCTAs, config->maxCTAs}) {
        REQUIRE(limit == NCCL_CONFIG_UNDEF_INT || limit > 0, ncclInvalidArgument,
                "a bad CTA limit");
    }

    const char* host = getenv("NCCL_HOSTID");
    const auto communicator = std::make_shared<ncclComm>();
    communicator->self = {rank, ranks, current_device(),
                          std::hash<std::string>()(host ? host : "")};
    communicator->mesh = std::make_unique<Mesh>(id.internal, communicator->self);
    communicator->is_mute = take_fault("nccl-mute", current_device());
    *created = communicator.get();
    communicators[*created] = communicator;
    count(Counter::communicators);
    return ncclInProgress;
}

// What is in progress happens on the second poll at the earliest.
ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t* state) {
    const auto held = lock();
    REQUIRE(communicators.count(communicator), ncclInvalidArgument, "no such communicator");
    if (communicator->state == ncclInProgress && std::exchange(communicator->was_polled, true)) {
        const bool is_connecting = communicator->ended.operations.empty();
        communicator->state =
            is_connecting ? connect(*communicator) : launch(communicators[communicator]);
    }
    *state = communicator->state;
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t communicator) {
    if (!communicator) return ncclSuccess;
    Lock held = lock();
    REQUIRE(communicators.count(communicator), ncclInvalidArgument, "no such communicator");
    count(Counter::aborts);
    if (take_fault("nccl-abort-hangs", communicator->self.device)) {
        held.unlock();
        while (true) pause();
    }
    if (communicator->unfinished) communicator->mesh->let_go();
    communicator->mesh.reset();
    communicator->last = {};
    communicators.erase(communicator);
    return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
    group_depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
    const auto held = lock();
    REQUIRE(group_depth > 0, ncclInvalidUsage, "no group is open");
    if (--group_depth > 0) return ncclSuccess;
    const Group group = std::exchange(open_group, {});
    if (group.error || group.operations.empty()) return group.error;
    if (const ncclResult_t error = check_ready(group.communicator)) return error;
    group.communicator->ended = group;
    group.communicator->was_polled = false;
    return group.communicator->state = ncclInProgress;
}

ncclResult_t ncclSend(const void* from, size_t length, ncclDataType_t type, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
    count(Counter::sends);
    return post({Operation::SEND, from, nullptr, length * size_of(type), type, peer}, communicator,
                stream);
}

ncclResult_t ncclRecv(void* to, size_t length, ncclDataType_t type, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
    return post({Operation::RECEIVE, nullptr, to, length * size_of(type), type, peer}, communicator,
                stream);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t length, ncclDataType_t type,
                           ncclComm_t communicator, cudaStream_t stream) {
    count(Counter::all_gathers);
    return post({Operation::ALL_GATHER, from, to, length * size_of(type), type, 0}, communicator,
                stream);
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t length, ncclDataType_t type,
                           ncclRedOp_t reduction, ncclComm_t communicator, cudaStream_t stream) {
    REQUIRE(type == ncclFloat32 && reduction == ncclSum, ncclInvalidArgument,
            "only sums of float32 are played");
    count(Counter::all_reduces);
    return post({Operation::ALL_REDUCE, from, to, length * size_of(type), type, 0}, communicator,
                stream);
}
