// The prefix cache's search, and what it keeps when memory is short.
#include "seeded_model.hpp"
#include "tiny_engine.hpp"

using namespace backplane;
using namespace backplane::test;

namespace {

constexpr int32_t end_of_turn = 2;

// An agent's conversation, as a template writes it that drops the reasoning of earlier answers.
struct Agent {
    // Returns the next prompt. Every fourth turn is the user's, and the others are a tool's.
    Tokens next_prompt() {
        const bool is_users = turns++ % 4 == 0;
        if (is_users) {
            history = without_reasoning;
        }
        add_to_both(words(is_users ? 20 : 40 + random() % 120));
        if (ends_turns) {
            add_to_both({end_of_turn});
        }
        add_to_both({3, 4});
        Tokens prompt = history;
        prompt.insert(prompt.end(), {5, 6}); // the answer's opening, which history never has

        const Tokens reasoning = words(keeps_reasoning_in_loop ? 30 : 0);
        history.insert(history.end(), reasoning.begin(), reasoning.end());
        add_to_both(words(25)); // the call, written otherwise than the model did
        add_to_both({end_of_turn});
        return prompt;
    }

    Tokens words(size_t count) {
        Tokens tokens(count);
        std::ranges::generate(tokens, [&] { return 7 + random() % 200; });
        return tokens;
    }

    void add_to_both(const Tokens &tokens) {
        for (Tokens *text : {&history, &without_reasoning}) {
            text->insert(text->end(), tokens.begin(), tokens.end());
        }
    }

    bool keeps_reasoning_in_loop; // until the user's next turn
    bool ends_turns;              // with a token that the scheduler knows
    std::mt19937 random;
    Tokens history;
    Tokens without_reasoning;
    size_t turns = 0;
};

} // namespace

TEST_CASE("the cache finds the longest shared prefix among many entries") {
    const PageGroup group;
    const uint32_t page_count = 4096;
    Sequences sequences({&group, 1}, {&page_count, 1}, 512);
    PrefixCache cache(sequences);
    std::mt19937 random;
    std::vector<PrefixKey> saved;
    for (int round = 0; round < 250; ++round) {
        PrefixKey key = saved.empty() ? PrefixKey() : saved[random() % saved.size()];
        key.tokens.resize(random() % (key.tokens.size() + 1));
        key.digests.erase(key.digests.lower_bound(key.tokens.size()), key.digests.end());
        key.scope = random() % 8 == 0 ? "other" : key.scope;
        Span span{Tokens(1 + random() % 200),
                  random() % 8 == 0 ? std::to_string(random() % 2) : ""};
        std::ranges::generate(span.tokens, [&] { return random() % 16 == 0 ? 1 : 0; });
        key.append(span);

        size_t longest = 0;
        for (const PrefixKey &other : saved) {
            longest = std::max(longest, common_length(key, other));
        }
        REQUIRE(cache.find(key, SIZE_MAX).start.length == longest);

        const uint32_t sequence = sequences.unused_number();
        std::vector<PageCopy> copies;
        sequences.grow({sequence, key.tokens.size()}, copies);
        cache.save(sequence, key);
        sequences.truncate(sequence, 0);
        saved.push_back(std::move(key));
    }
    CHECK(cache.make_room(std::array<size_t, 1>{page_count}));
    CHECK(sequences.pool(0).free_count() == page_count);
}

TEST_CASE("an agent's turns take 95% of the tokens that were seen before from the cache") {
    const std::string memory = GENERATE("qwen3", "gemma2", "qwen3_5");
    const auto [keeps_reasoning, ends_turns, sequences, agent_count] =
        GENERATE(table<bool, bool, uint32_t, uint32_t>(
            {{false, true, 1, 1}, {false, false, 1, 1}, {true, true, 1, 1}, {true, true, 12, 3}}));
    CAPTURE(memory, keeps_reasoning, ends_turns, agent_count);
    const Tiny tiny(seeded_case(memory));
    // There is room for four states or windows for each agent.
    Engine engine(tiny.model, tiny.cpu(),
                  {.context = 4096, .sequences = sequences, .threads = 1, .shares_cache = true});
    TestScheduler scheduler(engine, [](int32_t token) { return token == end_of_turn; });

    std::vector<Agent> agents;
    for (uint32_t seed = 0; seed < agent_count; ++seed) {
        Agent &agent = agents.emplace_back(Agent{keeps_reasoning, ends_turns});
        agent.add_to_both(agent.words(300)); // the system's turn is the same for all
        agent.add_to_both({end_of_turn});
        agent.random.seed(seed);
    }
    std::vector<PrefixKey> earlier;
    size_t seen = 0;
    size_t cached = 0;
    for (int turn = 0; turn < 20; ++turn) {
        for (Agent &agent : agents) {
            const PrefixKey prompt{.tokens = agent.next_prompt()};
            size_t longest = 0;
            for (const PrefixKey &other : earlier) {
                longest = std::max(longest, common_length(prompt, other));
            }
            seen += longest;
            cached += scheduler
                          .generate({.prompt = prompt.tokens,
                                     .max_tokens = 40,
                                     .on_token = [](int32_t, const Prediction &) { return true; }})
                          .cached_tokens;
            earlier.push_back(prompt);
        }
    }
    CHECK(static_cast<double>(cached) / static_cast<double>(seen) >= 0.95);
}
