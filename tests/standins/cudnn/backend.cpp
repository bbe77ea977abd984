// cuDNN's graph API: descriptors, heuristics, and the execution of a plan.
#include <algorithm>
#include <optional>

#include "descriptor.h"

using namespace standin;

Tensor::Tensor(const Descriptor& it)
    : id(it.one<int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID)),
      type(it.one<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE)),
      sizes(it.one<Four>(CUDNN_ATTR_TENSOR_DIMENSIONS)),
      strides(it.one<Four>(CUDNN_ATTR_TENSOR_STRIDES)),
      alignment(it.one<int64_t>(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT)),
      is_virtual(it.one<char>(CUDNN_ATTR_TENSOR_IS_VIRTUAL)),
      is_by_value(it.one<char>(CUDNN_ATTR_TENSOR_IS_BY_VALUE)) {}

size_t Tensor::extent() const {
    size_t last = 0;
    for (int axis = 0; axis < 4; axis++) last += (sizes[axis] - 1) * strides[axis];
    return last + 1;
}

namespace {

// In the order of the heuristics: those that a careless caller would take come first.
enum Engine { UNSTEADY, UNSUPPORTED, TENSOR_CORES, PLAIN, ENGINES };

constexpr int64_t WORKSPACE = 2048;

Shared& shared(cudnnBackendDescriptor_t handle) { return *static_cast<Shared*>(handle); }

size_t size_of(cudnnBackendAttributeType_t type) {
    switch (type) {
        case CUDNN_TYPE_BOOLEAN:
        case CUDNN_TYPE_CHAR: return 1;
        case CUDNN_TYPE_HANDLE:
        case CUDNN_TYPE_INT64:
        case CUDNN_TYPE_DOUBLE:
        case CUDNN_TYPE_VOID_PTR: return 8;
        default: return 4;
    }
}

template <class T> Attribute numbers(cudnnBackendAttributeType_t type, std::vector<T> values) {
    const auto* bytes = reinterpret_cast<const char*>(values.data());
    return {type, {bytes, bytes + values.size() * sizeof(T)}, {}};
}

Attribute number(int64_t value) { return numbers<int64_t>(CUDNN_TYPE_INT64, {value}); }
Attribute parts(std::vector<Shared> all) { return {CUDNN_TYPE_BACKEND_DESCRIPTOR, {}, all}; }

Shared finalized(cudnnBackendDescriptorType_t kind, std::map<Name, Attribute> attributes) {
    return std::make_shared<Descriptor>(Descriptor{kind, attributes, true});
}

// The names of its settings, and of its tensors.
std::pair<Name, std::vector<Name>> names_of(cudnnBackendDescriptorType_t kind) {
#define KIND(name) CUDNN_BACKEND_OPERATION_##name##_DESCRIPTOR
#define OF(name) CUDNN_ATTR_OPERATION_##name
#define CONVOLUTION(pass, x, w, y)                                        \
    {OF(CONVOLUTION_##pass##_CONV_DESC),                                  \
     {OF(CONVOLUTION_##pass##_##x), OF(CONVOLUTION_##pass##_##w), OF(CONVOLUTION_##pass##_##y)}}
    switch (kind) {
        case KIND(CONVOLUTION_FORWARD): return CONVOLUTION(FORWARD, X, W, Y);
        case KIND(CONVOLUTION_BACKWARD_DATA): return CONVOLUTION(BWD_DATA, DX, W, DY);
        case KIND(CONVOLUTION_BACKWARD_FILTER): return CONVOLUTION(BWD_FILTER, X, DW, DY);
        case KIND(MATMUL):
            return {OF(MATMUL_DESC), {OF(MATMUL_ADESC), OF(MATMUL_BDESC), OF(MATMUL_CDESC)}};
        case KIND(POINTWISE):
            return {OF(POINTWISE_PW_DESCRIPTOR),
                    {OF(POINTWISE_XDESC), OF(POINTWISE_BDESC), OF(POINTWISE_TDESC),
                     OF(POINTWISE_YDESC)}};
        case KIND(REDUCTION): return {OF(REDUCTION_DESC), {OF(REDUCTION_XDESC), OF(REDUCTION_YDESC)}};
        case KIND(RESHAPE): return {{}, {OF(RESHAPE_XDESC), OF(RESHAPE_YDESC)}};
        case KIND(RNG): return {OF(RNG_DESC), {OF(RNG_SEED), OF(RNG_OFFSET_DESC), OF(RNG_YDESC)}};
        default: return {};
    }
#undef CONVOLUTION
#undef OF
#undef KIND
}

struct Graph {
    std::vector<Operation> operations;
    std::optional<Convolution> convolution;

    explicit Graph(Descriptor& whole) {
        for (const Shared& it : whole.attributes[CUDNN_ATTR_OPERATIONGRAPH_OPS].descriptors) {
            const auto [settings, names] = names_of(it->kind);
            Operation& operation = operations.emplace_back(Operation{it, it->part(settings), {}});
            for (const Name name : names) {
                if (const Shared tensor = it->part(name)) operation.tensors.emplace_back(*tensor);
            }
            const Shared& given = operation.settings;
            if (given && given->kind == CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR) {
                convolution.emplace(operation);
            }
        }
    }

    bool is_consistent() const {
        if (convolution) return operations.size() == 1 && convolution->is_consistent();
        return std::all_of(operations.begin(), operations.end(), [](const Operation& it) {
            return it.tensors.size() >= 2 && standin::is_consistent(it);
        });
    }

    bool runs_on(Engine engine) const {
        const Tensor& first = operations[0].tensors[0];
        if (!convolution) {
            return engine == TENSOR_CORES && first.type == CUDNN_DATA_BFLOAT16 &&
                   first.sizes[3] % 8 == 0 && first.sizes[3] <= 128;
        }
        const auto& tensors = convolution->tensors;
        if (tensors[W].type != first.type || tensors[Y].type != first.type) return false;
        if (convolution->written == W && convolution->is_dilated()) return engine == UNSTEADY;
        return engine != UNSUPPORTED;
    }
};

Shared config_of(const Shared& graph, Engine engine) {
    std::vector<cudnnBackendNumericalNote_t> notes;
    if (engine == UNSTEADY) notes = {CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC};
    if (engine == TENSOR_CORES) notes = {CUDNN_NUMERICAL_NOTE_TENSOR_CORE};
    const Shared described =
        finalized(CUDNN_BACKEND_ENGINE_DESCRIPTOR,
                  {{CUDNN_ATTR_ENGINE_OPERATION_GRAPH, parts({graph})},
                   {CUDNN_ATTR_ENGINE_GLOBAL_INDEX, number(engine)},
                   {CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, numbers(CUDNN_TYPE_NUMERICAL_NOTE, notes)}});
    const auto kind = numbers(CUDNN_TYPE_KNOB_TYPE, std::vector{CUDNN_KNOB_TYPE_TILE_SIZE});
    const Shared knob = finalized(
        CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR,
        {{CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, kind}, {CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, number(1)}});
    return finalized(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR,
                     {{CUDNN_ATTR_ENGINECFG_ENGINE, parts({described})},
                      {CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, parts({knob})}});
}

std::pair<Graph, Engine> contents_of(const Descriptor& plan) {
    const Shared engine =
        plan.part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG)->part(CUDNN_ATTR_ENGINECFG_ENGINE);
    return {Graph(*engine->part(CUDNN_ATTR_ENGINE_OPERATION_GRAPH)),
            Engine(engine->one<int64_t>(CUDNN_ATTR_ENGINE_GLOBAL_INDEX))};
}

cudnnStatus_t check_handle(cudnnHandle_t handle) {
    if (check_context("cuDNN")) return CUDNN_STATUS_EXECUTION_FAILED;
    REQUIRE(handle && handle->device == current_device(), CUDNN_STATUS_BAD_PARAM,
            "the handle is not this device's");
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t finalize(Descriptor& it) {
    switch (it.kind) {
        case CUDNN_BACKEND_TENSOR_DESCRIPTOR: {
            const Tensor tensor(it);
            REQUIRE(it.all<int64_t>(CUDNN_ATTR_TENSOR_DIMENSIONS).size() == 4 &&
                        *std::min_element(tensor.sizes.begin(), tensor.sizes.end()) > 0 &&
                        tensor.alignment > 0,
                    CUDNN_STATUS_BAD_PARAM, "it needs four positive sizes, and an alignment");
            return CUDNN_STATUS_SUCCESS;
        }
        case CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR:
            REQUIRE(Graph(it).is_consistent(), CUDNN_STATUS_BAD_PARAM, "the tensors do not agree");
            return check_handle(it.one<cudnnHandle_t>(CUDNN_ATTR_OPERATIONGRAPH_HANDLE));
        case CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR: {
            const auto status = cudnnStatus_t(setting("STANDIN_CUDNN_STATUS", 0));
            const size_t device = current_device();
            if (status && setting("STANDIN_CUDNN_STATUS_DEVICE", device) == device) return status;
            const Shared graph = it.part(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH);
            REQUIRE(graph, CUDNN_STATUS_BAD_PARAM, "there is no graph");
            std::vector<Shared> configs;
            for (int nth = 0; nth < ENGINES; nth++) configs.push_back(config_of(graph, Engine(nth)));
            it.attributes[CUDNN_ATTR_ENGINEHEUR_RESULTS] = parts(configs);
            return CUDNN_STATUS_SUCCESS;
        }
        case CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR: {
            REQUIRE(it.part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG), CUDNN_STATUS_BAD_PARAM,
                    "there is no engine");
            const auto [graph, engine] = contents_of(it);
            if (!graph.runs_on(engine)) return CUDNN_STATUS_NOT_SUPPORTED;
            it.attributes[CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE] = number(WORKSPACE);
            return check_handle(it.one<cudnnHandle_t>(CUDNN_ATTR_EXECUTION_PLAN_HANDLE));
        }
        default: return CUDNN_STATUS_SUCCESS;
    }
}

}  // namespace

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t kind,
                                           cudnnBackendDescriptor_t* made) {
    *made = new Shared(new Descriptor{kind});
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t handle) {
    delete &shared(handle);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t handle, Name name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void* values) {
    REQUIRE(!shared(handle)->is_final, CUDNN_STATUS_BAD_PARAM, "it is finalized");
    Attribute& attribute = shared(handle)->attributes[name] = {type, {}, {}};
    if (type != CUDNN_TYPE_BACKEND_DESCRIPTOR) {
        const auto* bytes = static_cast<const char*>(values);
        attribute.bytes.assign(bytes, bytes + count * size_of(type));
        return CUDNN_STATUS_SUCCESS;
    }
    for (int64_t nth = 0; nth < count; nth++) {
        const Shared& part = shared(static_cast<const cudnnBackendDescriptor_t*>(values)[nth]);
        REQUIRE(part->is_final, CUDNN_STATUS_BAD_PARAM, "a part is not finalized");
        attribute.descriptors.push_back(part);
    }
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t handle) {
    const cudnnStatus_t status = finalize(*shared(handle));
    shared(handle)->is_final = status == CUDNN_STATUS_SUCCESS;
    return status;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t const handle, Name name,
                                       cudnnBackendAttributeType_t type, int64_t room,
                                       int64_t* count, void* values) {
    const Descriptor& it = *shared(handle);
    const auto found = it.attributes.find(name);
    REQUIRE(it.is_final && found != it.attributes.end() && found->second.type == type,
            CUDNN_STATUS_BAD_PARAM, "it is not finalized, or has no such attribute of that type");
    const auto& [_, bytes, descriptors] = found->second;
    *count = descriptors.size() + bytes.size() / size_of(type);
    std::copy_n(bytes.begin(), std::min(bytes.size(), room * size_of(type)),
                static_cast<char*>(values));
    for (size_t nth = 0; nth < std::min<size_t>(room, descriptors.size()); nth++) {
        Shared& into = shared(static_cast<cudnnBackendDescriptor_t*>(values)[nth]);
        REQUIRE(into->kind == descriptors[nth]->kind, CUDNN_STATUS_BAD_PARAM, "another kind");
        into = descriptors[nth];
    }
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t variant_pack) {
    if (const cudnnStatus_t error = check_handle(handle)) return error;
    const Descriptor& pack = *shared(variant_pack);
    const auto ids = pack.all<int64_t>(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
    const auto places = pack.all<void*>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS);
    void* workspace = pack.one<void*>(CUDNN_ATTR_VARIANT_PACK_WORKSPACE);
    REQUIRE(shared(plan)->is_final && pack.is_final && ids.size() == places.size() &&
                uintptr_t(workspace) % 16 == 0,
            CUDNN_STATUS_BAD_PARAM, "a bad plan, variant pack or workspace");
    Pointers pointers;
    for (size_t nth = 0; nth < ids.size(); nth++) pointers[ids[nth]] = places[nth];

    const auto [graph, engine] = contents_of(*shared(plan));
    std::vector<Span> touched = {{workspace, WORKSPACE}};
    // Numbers on the host are read now, and not when the stream gets there.
    const auto constants = std::make_shared<std::map<int64_t, float>>();
    for (const Operation& operation : graph.operations) {
        for (const Tensor& tensor : operation.tensors) {
            if (tensor.is_virtual) continue;
            void*& place = pointers[tensor.id];
            REQUIRE(place && (tensor.is_by_value || uintptr_t(place) % tensor.alignment == 0),
                    CUDNN_STATUS_BAD_PARAM, "a tensor is missing, or not aligned as it was described");
            if (!tensor.is_by_value) touched.push_back({place, tensor.bytes()});
            if (tensor.is_by_value) place = &((*constants)[tensor.id] = *static_cast<float*>(place));
        }
    }

    Precision precision = graph.operations[0].tensors[0].precision();
    if (precision == Precision::f32 && engine == TENSOR_CORES) precision = Precision::tf32;
    count(graph.convolution ? Counter::convolutions : Counter::attentions);
    if (graph.convolution && precision == Precision::bf16) count(Counter::bf16_convolutions);
    if (engine == UNSTEADY) count(Counter::nondeterministic_convolutions);
    const auto work = [=, graph = graph, engine = engine, kept = constants] {
        scribble(workspace, WORKSPACE);
        if (graph.convolution) return graph.convolution->run(pointers, precision, engine != UNSTEADY);
        interpret(graph.operations, pointers);
    };
    const CUresult error = enqueue(__func__, handle->stream, touched, work);
    return error ? CUDNN_STATUS_EXECUTION_FAILED : CUDNN_STATUS_SUCCESS;
}
