// Embedding and ranking texts.
#include <algorithm>

#include <fmt/core.h>

#include "backplane/helpers.h"
#include "boundary.hpp"
#include "handles.hpp"

using namespace backplane;
using namespace backplane::api;

namespace {

std::vector<EmbeddingText> read_texts(const bp_array &array) {
    require(array.data || array.count == 0, "the array of texts");
    std::vector<EmbeddingText> texts;
    for (uint32_t index = 0; index < array.count; ++index) {
        const auto *text = static_cast<const bp_text *>(bp_element(&array, index));
        check_size(text, array.stride, sizeof(bp_text), "bp_text");
        require(text->text || text->text_size == 0, "a text");
        require(text->ids || text->id_count == 0, "a text's array of ids");
        if (text->ids) {
            texts.emplace_back(std::vector<int32_t>(text->ids, text->ids + text->id_count));
        } else {
            texts.emplace_back(std::string_view(text->text, text->text_size));
        }
    }
    return texts;
}

// Leaves a row for each text in `numbers`, and returns those.
std::span<float> embed_into(bp_model &model, const bp_embed_request *caller, bool ranks,
                            float *numbers, size_t capacity) {
    const bp_embed_request given =
        read_struct(&required(caller, "the request"), "bp_embed_request");
    check_flags(given.flags, BP_EMBED_TRUNCATE | BP_EMBED_NORMALIZE | BP_EMBED_LOGITS);
    require(given.query || !ranks, "the query");
    if (!model.embedder) {
        throw std::invalid_argument("the model generates text; load an embedding model, or load "
                                    "this one with BP_MODEL_EMBEDDINGS or BP_MODEL_RERANKING");
    }
    const uint32_t earlier_cancellations = model.cancellations;
    EmbeddingRequest request{
        .texts = read_texts(given.texts),
        .truncates = (given.flags & BP_EMBED_TRUNCATE) != 0,
        .dimensions = static_cast<size_t>(given.dimensions),
        .is_cancelled = [&] { return model.cancellations != earlier_cancellations; }};
    if (ranks) {
        request.query = given.query;
    }
    if (given.prompt_name) {
        request.prompt_name = given.prompt_name;
    }
    if ((given.flags & BP_EMBED_NORMALIZE) != 0) {
        request.normalizes = true;
    }

    const size_t all = model.embedder->dimensions();
    const size_t count =
        request.texts.size() * (request.dimensions != 0 ? std::min(request.dimensions, all) : all);
    require(numbers || count == 0, "the place for the result");
    if (capacity < count) {
        throw std::invalid_argument(fmt::format(
            "the result has {} numbers, and its place holds {}; give it more", count, capacity));
    }
    std::ranges::copy(model.embedder->embed(request).numbers, numbers);
    return {numbers, count};
}

} // namespace

bp_status bp_embed(bp_model *model, const bp_embed_request *request, float *vectors,
                   size_t capacity, bp_error *error) {
    return guarded(error, [&] {
        embed_into(required(model, "the model"), request, false, vectors, capacity);
    });
}

bp_status bp_rerank(bp_model *model, const bp_embed_request *request, float *scores,
                    size_t capacity, bp_error *error) {
    return guarded(error, [&] {
        const std::span<float> logits =
            embed_into(required(model, "the model"), request, true, scores, capacity);
        if ((request->flags & BP_EMBED_LOGITS) == 0) {
            std::ranges::transform(logits, scores,
                                   [](float x) { return static_cast<float>(relevance_of(x)); });
        }
    });
}
