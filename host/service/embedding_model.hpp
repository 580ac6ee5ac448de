// An embedder or a reranker on its devices: texts go in, and vectors or scores come out. Every
// front end embeds here.
#pragma once

#include "embedder_graph.hpp"
#include "embedding_prompts.hpp"
#include "embedding_queue.hpp"
#include "opened_model.hpp"
#include "placement.hpp"

namespace backplane {

// The texts are borrowed only until the call that takes the request returns.
struct EmbeddingRequest {
    std::vector<EmbeddingText> texts;
    std::optional<std::string_view> query; // a reranker scores each text against it

    // A prompt goes before each text, or before the query. It is this one, or else the model's of
    // that name, or else the model's default.
    std::optional<std::string> prompt;
    std::optional<std::string> prompt_name;

    bool truncates = false;         // or else a text that is too long throws TextTooLong
    size_t dimensions = 0;          // how many of each vector's first numbers to keep; 0 for all
    std::optional<bool> normalizes; // to a length of 1; by default as the model's files say
    std::function<bool()> is_cancelled; // is asked on another thread, before each step
};

struct Embeddings {
    size_t count() const { return numbers.size() / width; }
    std::span<const float> row(size_t text) const {
        return std::span(numbers).subspan(text * width, width);
    }

    std::vector<float> numbers; // a row for each text; a reranker's holds one logit
    size_t width = 0;
    size_t tokens = 0;        // of all texts
    std::exception_ptr error; // if this is set, there are no numbers
};

// Turns a reranker's logit into a number from 0 to 1.
double relevance_of(float logit);

// The message calls it "text N", and a front end may give it a better name.
struct TextTooLong : std::invalid_argument {
    TextTooLong(size_t number, const PromptTooLong &cause, bool has_query,
                uint32_t longest_context);

    size_t index;
    std::string problem; // continues a sentence that begins with the text's name
};

// Any number of threads may use it at once, and their requests share steps.
class EmbeddingModel {
public:
    // One call of `submit` takes at most so many tokens, and gives at most so many numbers.
    static constexpr size_t max_request_size = 1 << 24;

    // Of `options`, the context is the length of a text and the batch that of a step. The opened
    // model need not be kept. `pooling` takes the place of the model's own.
    EmbeddingModel(const OpenedModel &opened, const std::vector<Device> &devices,
                   const EngineOptions &options, std::optional<Pooling> pooling = {});

    // Says where such a model would go, and what memory it would take there.
    static Placement plan(const Model &model, const std::vector<Device> &devices,
                          const EngineOptions &options, std::optional<Pooling> pooling);

    bool is_reranker() const { return pooling_ == Pooling::rank; }
    size_t dimensions() const { return is_reranker() ? 1 : width_; }
    uint32_t context() const { return encoder_.limits().length; }
    const EmbeddingPrompts &prompts() const { return prompts_; }
    const Tokenizer &tokenizer() const { return prompts_.tokenizer(); }
    std::vector<std::string> device_ids() const { return encoder_.executor().device_ids(); }

    // Returns one line with the devices, the pooling and the context.
    std::string summary() const;

    // Tells `profile` of all later steps. No request may be under way.
    void start_profile(Profile &profile) { encoder_.executor().start_profile(profile); }

    // Overrules the model's files, for the requests that do not say. None may be under way.
    void set_normalizes(bool normalizes) { normalizes_ = normalizes; }

    EmbeddingQueue &queue() { return queue_; }

    // Tokenizes on the calling thread, queues the texts and returns. It throws
    // std::invalid_argument for a request that cannot be served, and as EmbeddingQueue::add does.
    // Otherwise `done` is called once, on any thread, and must not wait or throw.
    void submit(const EmbeddingRequest &request, std::function<void(Embeddings)> done);

    // Waits for the result, and throws its error. The request may be of any size.
    Embeddings embed(const EmbeddingRequest &request);

private:
    EmbeddingModel(const Metadata &metadata, const Tokenizer &tokenizer, const EmbedderGraph &graph,
                   const std::vector<Device> &devices, const EngineOptions &options);

    void check(const EmbeddingRequest &request) const;
    EmbeddingJob::Text prepare(const EmbeddingRequest &request, size_t index,
                               std::string_view prompt) const;
    void enqueue(const EmbeddingRequest &request, std::function<void(Embeddings)> done,
                 bool is_limited);

    Pooling pooling_;
    bool is_causal_;
    bool normalizes_;
    bool has_segments_;
    size_t relevant_class_; // of a reranker with two
    size_t width_;          // of the graph's output
    uint32_t trained_context_;
    EmbeddingPrompts prompts_;
    Encoder encoder_;
    EmbeddingQueue queue_;
};

} // namespace backplane
