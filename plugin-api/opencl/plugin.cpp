// A complete backend for any OpenCL 1.2 device. It holds weights and caches in the device's memory,
// queues steps, and runs a whole Llama. The kit's adapter makes the C table from its four classes.
//
//     cmake -B build && cmake --build build
//     backplane check-plugin build/opencl.so
#include <array>
#include <deque>

#include "backplane/names.h"
#include "backplane/scratch.hpp"
#include "driver.hpp"

namespace opencl {
namespace {

namespace kit = backplane::plugin;

constexpr char kSource[] =
#include "kernels.inc"
    ;

// ---- Devices -----------------------------------------------------------------------------------

// bp_device.context points to this. The kernels are compiled for the first session, so that listing
// the devices stays quick.
struct Card {
    template <class Value>
    Value ask(cl_device_info question) const {
        Value value{};
        check(cl().GetDeviceInfo(id, question, sizeof value, &value, nullptr), "describe a device");
        return value;
    }

    void open() {
        const std::lock_guard lock(mutex);
        if (kernels) {
            return;
        }
        context = make("open the device", cl().ReleaseContext, cl().CreateContext, nullptr, 1, &id,
                       nullptr, nullptr);
        const char *source = kSource;
        auto program = make("read the kernels", cl().ReleaseProgram, cl().CreateProgramWithSource,
                            context.get(), 1, &source, nullptr);
        const std::string options = "-w -DTYPE_F32=" + std::to_string(BP_TYPE_F32) +
                                    " -DTYPE_F16=" + std::to_string(BP_TYPE_F16) +
                                    " -DTYPE_Q8_0=" + std::to_string(BP_TYPE_Q8_0) +
                                    " -DROPE_ADJACENT=" + std::to_string(BP_ROPE_ADJACENT) +
                                    " -DPAGE_TOKENS=" + std::to_string(BP_PAGE_TOKENS);
        check(cl().BuildProgram(program.get(), 1, &id, options.c_str(), nullptr, nullptr),
              "compile the kernels");
        kernels = std::move(program);
    }

    cl_device_id id = nullptr;
    std::array<char, 1024> name{};
    uint64_t largest_buffer = 0;
    bp_device device{};

    std::mutex mutex; // sessions may be opened on several threads at once
    Owned<cl_context> context{nullptr, nullptr};
    Owned<cl_program> kernels{nullptr, nullptr};
};

// The queue runs its commands in order, as the ABI asks of a session's steps and copies.
struct Session {
    Session(const bp_device &device, const bp_session_options &)
        : card(*static_cast<Card *>(device.context)) {
        card.open();
        queue = make("make a queue", cl().ReleaseCommandQueue, cl().CreateCommandQueue,
                     card.context.get(), card.id, 0);
    }

    Owned<cl_mem> allocate(uint64_t bytes) const {
        return make("allocate memory", cl().ReleaseMemObject, cl().CreateBuffer, card.context.get(),
                    CL_MEM_READ_WRITE, bytes, nullptr);
    }

    Card &card;
    Owned<cl_command_queue> queue{nullptr, nullptr};
};

// ---- Weights and caches ------------------------------------------------------------------------

// A weight is uploaded in runs of whole rows, so it is never in the host's memory as well.
struct Weight {
    static constexpr uint64_t kRunBytes = 1 << 20;

    static uint64_t bytes(const bp_weight_info &info) { return bp_weight_bytes(&info); }

    Weight(Session &session, const bp_weight_info &info, const bp_weight_source &source)
        : buffer(session.allocate(bytes(info))) {
        std::vector<std::byte> run(kit::round_up(kRunBytes, bp_row_bytes(info.type, info.columns)));
        for (uint64_t offset = 0; offset < bytes(info); offset += run.size()) {
            const uint64_t size = std::min<uint64_t>(run.size(), bytes(info) - offset);
            kit::read_weight(source, offset, size, run.data());
            check(cl().EnqueueWriteBuffer(session.queue.get(), buffer.get(), CL_TRUE, offset, size,
                                          run.data(), 0, nullptr, nullptr),
                  "upload a weight");
        }
    }

    Owned<cl_mem> buffer;
};

// A page is [position][keys, values][head][element], as f16.
struct Cache {
    static uint64_t bytes(const bp_cache_info &info) {
        return 2 * sizeof(bp_f16) * BP_PAGE_TOKENS * info.head_count * info.head_size *
               info.page_count;
    }

    Cache(Session &owner, const bp_cache_info &info)
        : session(owner), buffer(owner.allocate(bytes(info))),
          page_bytes(bytes(info) / info.page_count) {}

    void copy_page(uint32_t from, uint32_t to) const {
        if (from != to) {
            check(cl().EnqueueCopyBuffer(session.queue.get(), buffer.get(), buffer.get(),
                                         from * page_bytes, to * page_bytes, page_bytes, 0, nullptr,
                                         nullptr),
                  "copy a page");
        }
    }

    Session &session;
    Owned<cl_mem> buffer;
    uint64_t page_bytes;
};

// ---- What it can run, and how much memory that takes -------------------------------------------

bool supports(const bp_device *device, const bp_graph *graph, const bp_node *node) {
    constexpr uint32_t kOperations[] = {BP_OP_EMBED,    BP_OP_SELECT_ROWS, BP_OP_ADD,
                                        BP_OP_RMS_NORM, BP_OP_MATMUL,      BP_OP_GATED_ACTIVATION,
                                        BP_OP_ROPE,     BP_OP_ATTENTION,   BP_OP_TOP_K};
    const auto knows_type = [](bp_type type) {
        return type == BP_TYPE_F32 || type == BP_TYPE_F16 || type == BP_TYPE_Q8_0 ||
               type == BP_TYPE_Q4_0;
    };
    const uint64_t largest = static_cast<const Card *>(device->context)->largest_buffer;
    return kit::is_known(*graph, *node, {kOperations, knows_type}) &&
           (node->op != BP_OP_GATED_ACTIVATION ||
            node->parameters.activation.function == BP_ACTIVATION_SILU) &&
           (node->weights[0] == BP_NONE ||
            Weight::bytes(*bp_graph_weight(graph, node->weights[0])) <= largest) &&
           (node->cache == BP_NONE || Cache::bytes(*bp_graph_cache(graph, node->cache)) <= largest);
}

// Nothing is fused here, so each node is a phase. Values share memory once they are not needed.
kit::ScratchLayout lay_out_values(const bp_graph &graph) {
    std::vector<kit::Phase> phases;
    for (uint32_t i = 0; i < graph.nodes.count; ++i) {
        const bp_node &node = *bp_graph_node(&graph, i);
        phases.push_back({node, {std::begin(node.inputs), std::end(node.inputs)}, {node.output}});
        std::erase(phases.back().reads, BP_NONE);
    }
    return kit::lay_out_scratch(graph, phases);
}

// These are the tokens, positions, sequences, selected rows and page tables of the largest step.
uint64_t step_bytes(const bp_graph &graph) {
    return sizeof(uint32_t) *
           (uint64_t{3} * graph.max_tokens + graph.max_selected +
            uint64_t{graph.page_table_count} * graph.max_sequences * graph.max_pages);
}

bp_status estimate(const bp_device *, const bp_graph *const *graphs, uint32_t graph_count,
                   bp_memory_estimate *estimate, bp_error *error) {
    return kit::guarded(error, [&] {
        const std::span all(graphs, graph_count);
        estimate->device = kit::stored_bytes(all, Weight::bytes, Cache::bytes);
        for (const bp_graph *graph : all) {
            estimate->device += lay_out_values(*graph).bytes + step_bytes(*graph);
        }
        estimate->host = 2 * kit::max_port_bytes(all); // for the two steps in flight
        estimate->host_loading = Weight::kRunBytes;
    });
}

// ---- Programs ----------------------------------------------------------------------------------

// kernels.cl says what these mean.
struct Arguments {
    uint64_t y, x0, x1, x2;
    uint32_t rows, items, width, x0_width, type, columns, head_count, head_size;
    uint32_t parameters[3];
    uint32_t ids, positions, sequences, selected, page_table, page_stride, chooses;
};

class Program {
public:
    // The graph is only borrowed, so the program notes all that it will need of it.
    Program(Session &session, const bp_graph &graph, const std::vector<Weight *> &weights,
            const std::vector<Cache *> &caches)
        : session_(session), layout_(lay_out_values(graph)),
          values_(session.allocate(layout_.bytes)), step_(session.allocate(step_bytes(graph))),
          choices_(
              session.allocate(sizeof(int32_t) * std::max(graph.max_tokens, graph.max_selected))),
          inputs_(kit::ports(graph.inputs)), outputs_(kit::ports(graph.outputs)),
          page_table_count_(graph.page_table_count) {
        for (uint32_t i = 0; i < graph.values.count; ++i) {
            shapes_.push_back(*bp_graph_value(&graph, i));
        }
        const auto buffer_of = [](const auto &objects, uint32_t index) {
            return index == BP_NONE ? nullptr : objects[index]->buffer.get();
        };
        for (uint32_t i = 0; i < graph.nodes.count; ++i) {
            const bp_node &node = *bp_graph_node(&graph, i);
            add_launches(graph, node,
                         {values_.get(), step_.get(), choices_.get(),
                          buffer_of(weights, node.weights[0]), buffer_of(weights, node.weights[1]),
                          buffer_of(caches, node.cache)});
        }
    }

    // Steps in flight still read `pending_`, and write to the host's outputs.
    ~Program() { cl().Finish(queue()); }

    void submit(const bp_step &step) {
        Pending &pending = pending_.emplace_back();
        const auto append = [&](const auto *array, size_t count) {
            pending.words.insert(pending.words.end(), array, array + count);
            return static_cast<uint32_t>(pending.words.size() - count);
        };
        const uint32_t table_words = step.sequence_count * step.page_stride;
        const uint32_t tokens = append(step.tokens, step.token_count);
        const uint32_t positions = append(step.positions, step.token_count);
        const uint32_t sequences = append(step.sequences, step.token_count);
        const uint32_t selected = append(step.selected, step.selected_count);
        const uint32_t tables = append(step.page_tables, size_t{page_table_count_} * table_words);
        upload(step_.get(), 0, std::as_bytes(std::span(pending.words)));
        for (size_t port = 0; port < inputs_.size(); ++port) {
            const bp_value &shape = shapes_[inputs_[port]];
            const float *from = step.inputs[port];
            const std::vector<float> &copy = pending.inputs.emplace_back(
                from, from + size_t{bp_row_count(&shape, &step)} * shape.width);
            upload(values_.get(), layout_.offsets[inputs_[port]], std::as_bytes(std::span(copy)));
        }

        for (const Launch &launch : launches_) {
            Arguments a = launch.arguments;
            a.rows = bp_row_count(&shapes_[launch.node.output], &step);
            a.ids = launch.node.flags & BP_EMBED_BY_POSITION ? positions : tokens;
            a.positions = positions;
            a.sequences = sequences;
            a.selected = selected;
            a.page_table = tables + a.page_table * table_words;
            a.page_stride = step.page_stride;
            run(launch.kernel.get(), a);
        }

        for (size_t port = 0; port < outputs_.size(); ++port) {
            const uint32_t value = outputs_[port];
            if (const size_t bytes =
                    sizeof(float) * step.output_rows[port] * shapes_[value].width) {
                check(cl().EnqueueReadBuffer(queue(), values_.get(), CL_FALSE,
                                             layout_.offsets[value], bytes, step.outputs[port], 0,
                                             nullptr, nullptr),
                      "fetch an output");
            }
        }
        cl_event done = nullptr;
        check(cl().EnqueueMarkerWithWaitList(queue(), 0, nullptr, &done), "queue a step");
        pending.done = {done, cl().ReleaseEvent};
        check(cl().Flush(queue()), "start a step");
    }

    void wait() {
        cl_event done = pending_.front().done.get();
        check(cl().WaitForEvents(1, &done), "finish a step");
        pending_.pop_front();
    }

private:
    struct Launch {
        Owned<cl_kernel> kernel;
        bp_node node;
        Arguments arguments; // `page_table` is its number here, and its place in a step
    };

    // A step's arrays are only borrowed, and the queue reads them later. So it reads these copies.
    struct Pending {
        std::vector<uint32_t> words;
        std::vector<std::vector<float>> inputs;
        Owned<cl_event> done{nullptr, nullptr};
    };

    using Buffers = std::array<cl_mem, 6>; // in the order of the kernels' parameters

    cl_command_queue queue() const { return session_.queue.get(); }

    void add_launches(const bp_graph &graph, const bp_node &node, const Buffers &buffers) {
        const auto place_of = [&](uint32_t value) {
            return value == BP_NONE ? 0 : layout_.offsets[value] / sizeof(float);
        };
        Arguments a{place_of(node.output), place_of(node.inputs[0]), place_of(node.inputs[1]),
                    place_of(node.inputs[2])};
        a.items = a.width = shapes_[node.output].width;
        a.x0_width = node.inputs[0] == BP_NONE ? 0 : shapes_[node.inputs[0]].width;
        a.chooses = node.output == kit::choice_value(graph);
        std::copy_n(node.parameters.words, std::size(a.parameters), a.parameters);
        if (node.weights[0] != BP_NONE) {
            a.type = bp_graph_weight(&graph, node.weights[0])->type;
            a.columns = bp_graph_weight(&graph, node.weights[0])->columns;
        }

        if (node.op == BP_OP_ATTENTION) {
            const bp_cache_info &cache = *bp_graph_cache(&graph, node.cache);
            a.head_count = cache.head_count;
            a.head_size = cache.head_size;
            a.page_table = cache.page_table;
            a.items = cache.head_count * cache.head_size;
            if (node.inputs[1] != BP_NONE) {
                add_launch("store", node, a, buffers);
            }
            a.items = a.width / cache.head_size;
        } else if (node.op == BP_OP_RMS_NORM) {
            a.items = a.width / a.columns;
        } else if (node.op == BP_OP_TOP_K) {
            a.items = 1;
        }
        add_launch(bp_operation_name(node.op), node, a, buffers);
    }

    void add_launch(const char *name, const bp_node &node, const Arguments &arguments,
                    const Buffers &buffers) {
        auto kernel = make("find a kernel", cl().ReleaseKernel, cl().CreateKernel,
                           session_.card.kernels.get(), name);
        for (cl_uint i = 0; i < buffers.size(); ++i) {
            check(cl().SetKernelArg(kernel.get(), i, sizeof(void *), &buffers[i]), "bind a buffer");
        }
        launches_.push_back({std::move(kernel), node, arguments});
    }

    void upload(cl_mem buffer, uint64_t offset, std::span<const std::byte> bytes) const {
        if (!bytes.empty()) {
            check(cl().EnqueueWriteBuffer(queue(), buffer, CL_FALSE, offset, bytes.size(),
                                          bytes.data(), 0, nullptr, nullptr),
                  "upload a step");
        }
    }

    // Some drivers compile a kernel again for each size of work group, so there is only one.
    void run(cl_kernel kernel, const Arguments &arguments) const {
        constexpr size_t kGroup = 32;
        if (const size_t items = kit::round_up(size_t{arguments.rows} * arguments.items, kGroup)) {
            check(cl().SetKernelArg(kernel, Buffers().size(), sizeof arguments, &arguments),
                  "pass arguments");
            check(cl().EnqueueNDRangeKernel(queue(), kernel, 1, nullptr, &items, &kGroup, 0,
                                            nullptr, nullptr),
                  "start a kernel");
        }
    }

    Session &session_;
    kit::ScratchLayout layout_;
    Owned<cl_mem> values_;
    Owned<cl_mem> step_;
    Owned<cl_mem> choices_; // of the last step, for BP_PREVIOUS_CHOICE
    std::vector<uint32_t> inputs_;
    std::vector<uint32_t> outputs_;
    uint32_t page_table_count_;
    std::vector<bp_value> shapes_;
    std::vector<Launch> launches_;
    std::deque<Pending> pending_; // the oldest first
};

// ---- Registration ------------------------------------------------------------------------------

class Registration {
public:
    Registration(const bp_host &host, void (*shutdown)()) {
        std::array<cl_platform_id, 16> platforms{};
        cl().GetPlatformIDs(platforms.size(), platforms.data(),
                            nullptr); // it fails if there is none
        for (cl_platform_id platform : platforms) {
            std::array<cl_device_id, 64> ids{};
            if (platform) {
                cl().GetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, ids.size(), ids.data(), nullptr);
            }
            for (size_t i = 0; i < ids.size() && ids[i]; ++i) {
                add_card(ids[i]);
            }
        }
        if (cards_.empty()) {
            host.explain(
                &host, "OpenCL has no device",
                "install the OpenCL driver of your device, or pocl-opencl-icd for the CPU");
        }
        table_.name = "opencl";
        table_.device_count = static_cast<uint32_t>(devices_.size());
        table_.devices = devices_.data();
        table_.supports = supports;
        table_.estimate = estimate;
        table_.shutdown = shutdown;
    }

    const bp_plugin *plugin() const { return &table_; }

private:
    // OpenCL 1.2 cannot tell how much memory is free.
    void add_card(cl_device_id id) {
        Card &card = cards_.emplace_back();
        card.id = id;
        card.name = card.ask<decltype(card.name)>(CL_DEVICE_NAME);
        card.largest_buffer = card.ask<cl_ulong>(CL_DEVICE_MAX_MEM_ALLOC_SIZE);
        const bool is_cpu = (card.ask<cl_device_type>(CL_DEVICE_TYPE) & CL_DEVICE_TYPE_CPU) != 0;
        const auto memory = card.ask<cl_ulong>(CL_DEVICE_GLOBAL_MEM_SIZE);
        card.device = {.struct_size = sizeof(bp_device),
                       .kind = is_cpu ? BP_KIND_SOFTWARE : BP_KIND_GPU,
                       .family = "opencl",
                       .description = card.name.data(),
                       .rank = 50,
                       .memory_total = memory,
                       .memory_free = memory,
                       .context = &card};
        devices_.push_back(&card.device);
    }

    std::deque<Card> cards_;
    std::vector<const bp_device *> devices_;
    bp_plugin table_ = kit::Adapter<Session, Weight, Cache, Program>::table();
};

} // namespace
} // namespace opencl

BP_PLUGIN_ENTRY(host) {
    using namespace opencl;
    if (!(host->wanted_kinds & (BP_KIND_GPU | BP_KIND_SOFTWARE))) {
        host->explain(host, "no GPU was asked for", nullptr);
        return nullptr;
    }
    const bp_plugin *plugin = nullptr;
    bp_error error{};
    if (kit::guarded(&error, [&] { plugin = kit::Registrations<Registration>::add(*host); }) !=
        BP_OK) {
        host->explain(host, error.message, "install ocl-icd-libopencl1 and an OpenCL driver");
    }
    return plugin;
}
