#include "loading.hpp"
#include "model_builder.hpp"
#include "tiny_engine.hpp"

namespace backplane::test {

TEST_CASE_METHOD(Tiny, "rows that the host works out see the earlier tokens of their own text") {
    std::map<uint32_t, Tokens> seen; // by position
    ModelBuilder g(model, 0);
    const WeightId table = g.tensor("token_embd.weight");
    const ValueId x = g.embed(table);
    const ValueId rows = g.token_input(
        "rows", g.width(x), 2,
        [&](std::span<const int32_t> recent, uint32_t position, std::span<float> row) {
            seen[position].assign(recent.begin(), recent.end());
            // The row is the embedding of the oldest of those tokens.
            model.find_tensor("token_embd.weight")
                ->read(recent.front() * row.size_bytes(), std::as_writable_bytes(row));
        });
    g.attention_cache(g.attention_shape());
    Engine engine(g.finish(g.logits(g.select_rows(rows)), 1), [&](const ModelGraph &graph) {
        return place_and_load(graph, gpus(), {.sequences = 2, .threads = 1});
    });
    CHECK_FALSE(engine.can_run_ahead());

    const Tokens text = random_tokens(65);
    const auto logits_after = [&](uint32_t sequence, std::span<const int32_t> tokens) {
        const std::span<const float> logits =
            engine.prefill(sequence, tokens, Logits::all).logits();
        return std::vector(logits.begin(), logits.end());
    };
    const std::vector<float> of_64th = logits_after(0, std::span(text).subspan(63, 1));
    engine.truncate(0, 0);
    CHECK(logits_after(0, text) != of_64th);
    CHECK(seen[0] == Tokens{text[0]});
    CHECK(seen[64] == Tokens{text[62], text[63], text[64]});

    // A copy shares the last page until it writes there.
    const uint32_t copy = engine.sequences().copy(0);
    CHECK(logits_after(copy, Tokens{5}) == of_64th);
    CHECK(seen[65] == Tokens{text[63], text[64], 5});
    logits_after(0, Tokens{6});
    logits_after(copy, Tokens{7});
    CHECK(seen[66] == Tokens{text[64], 5, 7});
}

} // namespace backplane::test
