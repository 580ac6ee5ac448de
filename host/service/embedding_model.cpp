#include "embedding_model.hpp"

#include <algorithm>
#include <cmath>
#include <future>
#include <numeric>

#include <fmt/core.h>

namespace backplane {
namespace {

// A GPU needs many tokens to fill it. On a CPU a step's activations should stay in the caches.
constexpr uint32_t gpu_step_tokens = 8192;
constexpr uint32_t cpu_step_tokens = 512;
constexpr uint32_t max_texts_in_a_step = 512;

// The requests that wait hold at most so many tokens and numbers, which take 512 MiB.
constexpr size_t max_waiting_size = 1 << 27;

uint32_t step_tokens(const std::vector<Device> &devices, const EngineOptions &options) {
    if (options.batch != 0) {
        return options.batch;
    }
    return devices.front().is_gpu() && options.gpu_layers != 0U ? gpu_step_tokens : cpu_step_tokens;
}

EncoderLimits limits_for(const EmbedderGraph &graph, const std::vector<Device> &devices,
                         const EngineOptions &options) {
    return {.length = graph.length,
            .tokens = step_tokens(devices, options),
            .sequences = max_texts_in_a_step};
}

// Of the sessions that models share, only the CPU's serves several of them.
std::shared_ptr<TurnLock> shared_turns(const Encoder &encoder, const EngineOptions &options) {
    for (const std::string &id : encoder.executor().device_ids()) {
        if (options.sessions && options.sessions->contains(id) &&
            options.sessions->at(id)->device().is_cpu()) {
            return options.sessions->at(id)->turns();
        }
    }
    return nullptr;
}

void normalize_vector(std::span<float> vector) {
    const double length = std::sqrt(std::transform_reduce(
        vector.begin(), vector.end(), 0.0, std::plus<>(), [](double x) { return x * x; }));
    const auto factor = static_cast<float>(1 / std::max(length, 1e-12));
    std::ranges::for_each(vector, [&](float &x) { x *= factor; });
}

// Says what becomes of each row that the graph gives.
struct RowFinish {
    size_t given_width;
    size_t kept_width;
    bool normalizes;

    // A reranker with two classes scores by their difference.
    std::optional<size_t> relevant_class;

    void operator()(std::vector<float> &numbers) const {
        const size_t count = numbers.size() / given_width;
        for (size_t text = 0; text < count; ++text) {
            const std::span<float> row =
                std::span(numbers).subspan(text * given_width, given_width);
            if (!std::ranges::all_of(row, [](float x) { return std::isfinite(x); })) {
                throw std::runtime_error("the model computed a result that is not a number, so its "
                                         "weights may be damaged; download it again");
            }
            if (relevant_class) {
                row[0] = row[*relevant_class] - row[1 - *relevant_class];
            } else if (normalizes) {
                normalize_vector(row.first(kept_width));
            }
            if (kept_width != given_width && text != 0) {
                std::ranges::copy(row.first(kept_width), numbers.data() + text * kept_width);
            }
        }
        numbers.resize(count * kept_width);
    }
};

std::string excess_of(const PromptTooLong &cause, bool has_query, uint32_t longest_context) {
    return fmt::format(
        "has {} tokens{}, and the maximum context length is {} tokens; split it, {}or ask for "
        "truncation",
        cause.tokens ? std::to_string(*cause.tokens) : fmt::format("more than {}", cause.context),
        has_query ? " with the query" : "", cause.context,
        longest_context > cause.context ? fmt::format("raise -c up to {}, ", longest_context) : "");
}

} // namespace

double relevance_of(float logit) {
    return 1 / (1 + std::exp(-static_cast<double>(logit)));
}

TextTooLong::TextTooLong(size_t number, const PromptTooLong &cause, bool has_query,
                         uint32_t longest_context)
    : std::invalid_argument(
          fmt::format("text {} {}", number, excess_of(cause, has_query, longest_context))),
      index(number), problem(excess_of(cause, has_query, longest_context)) {}

EmbeddingModel::EmbeddingModel(const OpenedModel &opened, const std::vector<Device> &devices,
                               const EngineOptions &options, std::optional<Pooling> pooling)
    : EmbeddingModel(opened.model().metadata, opened.tokenizer(),
                     build_embedder_graph(opened.model(), pooling, options.context), devices,
                     options) {}

EmbeddingModel::EmbeddingModel(const Metadata &metadata, const Tokenizer &tokenizer,
                               const EmbedderGraph &graph, const std::vector<Device> &devices,
                               const EngineOptions &options)
    : pooling_(graph.pooling), is_causal_(graph.is_causal),
      normalizes_(metadata.find<bool>(architecture_key(metadata, normalizes_key)).value_or(true)),
      has_segments_(std::ranges::count(graph.model.graph.subgraphs[0].inputs, segment_port,
                                       &Port::name) != 0),
      relevant_class_(graph.relevant_class),
      width_(graph.model.graph.values[graph.model.graph.output(embedding_port)].width),
      trained_context_(metadata.get<uint32_t>(architecture_key(metadata, "context_length"))),
      prompts_(metadata, tokenizer, graph.length, is_reranker() && is_causal_),
      encoder_(graph.model, devices, options, limits_for(graph, devices, options)),
      queue_(encoder_, step_tokens(devices, options), width_, shared_turns(encoder_, options)) {}

Placement EmbeddingModel::plan(const Model &model, const std::vector<Device> &devices,
                               const EngineOptions &options, std::optional<Pooling> pooling) {
    const EmbedderGraph graph = build_embedder_graph(model, pooling, options.context);
    return Encoder::plan(graph.model, devices, options, limits_for(graph, devices, options));
}

std::string EmbeddingModel::summary() const {
    const std::string result = is_reranker()
                                   ? "ranks documents"
                                   : fmt::format("{} dimensions from the {}", width_,
                                                 pooling_ == Pooling::mean  ? "mean of the tokens"
                                                 : pooling_ == Pooling::cls ? "first token"
                                                                            : "last token");
    return fmt::format("{}; {}; context {}", encoder_.executor().summary(), result, context());
}

void EmbeddingModel::check(const EmbeddingRequest &request) const {
    if (request.query.has_value() != is_reranker()) {
        throw std::invalid_argument(
            is_reranker() ? "the model is a reranker, which scores documents against a query and "
                            "gives no embeddings; name an embedding model"
                          : "the model gives embeddings, and has no head that ranks documents; "
                            "name a reranker");
    }
    if (request.dimensions > dimensions()) {
        throw std::invalid_argument(
            fmt::format("{} dimensions are more than the model's {}; ask for fewer",
                        request.dimensions, dimensions()));
    }
}

EmbeddingJob::Text EmbeddingModel::prepare(const EmbeddingRequest &request, size_t index,
                                           std::string_view prompt) const try {
    const EmbeddingText &given = request.texts[index];
    if (request.query && !std::holds_alternative<std::string_view>(given)) {
        throw std::invalid_argument("a reranker takes documents as texts, and not as token ids");
    }
    EmbeddingTokens tokens =
        request.query ? prompts_.for_pair(*request.query, std::get<std::string_view>(given), prompt,
                                          request.truncates)
                      : prompts_.for_text(given, prompt, request.truncates);
    if (tokens.ids.empty()) {
        throw std::invalid_argument(
            fmt::format("text {} is empty, and the model needs a token; leave it out", index));
    }
    encoder_.check_tokens(tokens.ids);

    const auto last = static_cast<uint32_t>(tokens.ids.size() - 1);
    const bool takes_last = pooling_ == Pooling::last || (is_reranker() && is_causal_);
    EmbeddingJob::Text text{.tokens = std::move(tokens.ids),
                            .selected = takes_last ? last : std::min(tokens.first_pooled, last)};
    if (has_segments_ && tokens.first_of_second_type <= last) {
        text.segments.resize(tokens.first_of_second_type, 0);
        text.segments.resize(text.tokens.size(), 1);
    }
    return text;
} catch (const PromptTooLong &cause) {
    throw TextTooLong(index, cause, is_reranker(), trained_context_);
}

void EmbeddingModel::enqueue(const EmbeddingRequest &request, std::function<void(Embeddings)> done,
                             bool is_limited) {
    check(request);
    const std::string_view prompt =
        request.prompt ? *request.prompt : prompts_.prompt_named(request.prompt_name);
    Embeddings result{.width = request.dimensions != 0 ? request.dimensions : dimensions()};
    EmbeddingJob job{.is_cancelled = request.is_cancelled};
    for (size_t index = 0; index < request.texts.size(); ++index) {
        if (is_limited &&
            std::max(result.tokens, request.texts.size() * width_) > max_request_size) {
            throw std::invalid_argument(fmt::format(
                "a request is limited to {0} tokens, and to {0} numbers in its vectors; send the "
                "texts in several",
                max_request_size));
        }
        job.texts.push_back(prepare(request, index, prompt));
        result.tokens += job.texts.back().tokens.size();
    }
    if (job.texts.empty()) {
        done(std::move(result));
        return;
    }

    RowFinish finish{width_, result.width,
                     !is_reranker() && request.normalizes.value_or(normalizes_)};
    if (is_reranker() && width_ == 2) {
        finish.relevant_class = relevant_class_;
    }
    job.done = [finish, result, done = std::move(done)](std::vector<float> rows,
                                                        std::exception_ptr error) mutable {
        result.error = std::move(error);
        try {
            finish(rows);
            result.numbers = std::move(rows);
        } catch (const std::exception &) {
            result.error = std::current_exception();
        }
        done(std::move(result));
    };
    queue_.add(std::move(job), is_limited ? max_waiting_size : SIZE_MAX);
}

void EmbeddingModel::submit(const EmbeddingRequest &request, std::function<void(Embeddings)> done) {
    enqueue(request, std::move(done), true);
}

Embeddings EmbeddingModel::embed(const EmbeddingRequest &request) {
    const auto promise = std::make_shared<std::promise<Embeddings>>();
    std::future<Embeddings> future = promise->get_future();
    enqueue(
        request, [promise](Embeddings result) { promise->set_value(std::move(result)); }, false);
    Embeddings result = future.get();
    if (result.error) {
        std::rethrow_exception(result.error);
    }
    return result;
}

} // namespace backplane
