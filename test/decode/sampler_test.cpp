#include <algorithm>
#include <cmath>
#include <numeric>

#include "host_sampling.hpp"
#include "sampler.hpp"
#include "testing.hpp"

using namespace backplane;
using namespace backplane::test;

namespace {

// Tokens 0 to 4 have the probabilities 0.1, 0.4, 0.05, 0.25 and 0.2.
const std::vector<float> five_logits = {std::log(2.0f), std::log(8.0f), 0, std::log(5.0f),
                                        std::log(4.0f)};

SamplingOptions no_filters() {
    return {.temperature = 1, .top_k = 0, .top_p = 1, .min_p = 0};
}

std::vector<int32_t> draws(const SamplingOptions &options, size_t count,
                           const std::vector<float> &logits = five_logits,
                           std::vector<int32_t> text = {}) {
    Sampler sampler(options, static_cast<uint32_t>(logits.size()), text);
    for (size_t drawn = 0; drawn < count; ++drawn) {
        const Sampled sampled = sample_on_host(sampler.next(), {{}, logits});
        sampler.accept(sampled, text);
        text.push_back(sampled.token);
    }
    return {text.end() - static_cast<ptrdiff_t>(count), text.end()};
}

// Follows the manual word for word, and takes a number from `random` only if it has a choice.
int32_t draw_by_sorting(const SamplingOptions &options, const std::vector<float> &logits,
                        std::span<const int32_t> text, size_t prompt_length, std::mt19937 &random) {
    std::vector<Candidate> kept;
    for (int32_t id = 0; id < std::ssize(logits); ++id) {
        float z = logits[id];
        if (std::ranges::count(text.last(std::min<size_t>(text.size(), options.repeat_window)),
                               id)) {
            z = z > 0 ? z / options.repeat_penalty : z * options.repeat_penalty;
        }
        if (const auto times = std::ranges::count(text.subspan(prompt_length), id)) {
            z -= options.presence_penalty + options.frequency_penalty * static_cast<float>(times);
        }
        kept.push_back({id, z});
    }
    std::ranges::sort(kept, Candidate::is_better);
    kept.resize(options.top_k == 0 ? kept.size() : options.top_k);
    const auto sums = [&](double temperature) {
        std::vector<double> running;
        for (double sum = 0; const Candidate &candidate : kept) {
            running.push_back(sum += std::exp((candidate.logit - kept[0].logit) / temperature));
        }
        return running;
    };
    if (const std::vector<double> plain = sums(1); options.top_p < 1) {
        kept.resize(std::ranges::lower_bound(plain, options.top_p * plain.back()) - plain.begin() +
                    1);
    }
    while (kept.back().logit < kept[0].logit + std::log(options.min_p)) {
        kept.pop_back();
    }
    const std::vector<double> warm = sums(options.temperature);
    const double share = kept.size() == 1 ? 0 : std::ldexp(static_cast<double>(random()), -32);
    return kept[std::ranges::upper_bound(warm, share * warm.back()) - warm.begin()].id;
}

// Each count must lie within four standard deviations, so a weight of 0 is never drawn.
void check_frequencies(const SamplingOptions &options, const std::vector<double> &weights) {
    constexpr size_t count = 20000;
    const std::vector<int32_t> tokens = draws(options, count);
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    for (int32_t id = 0; id < std::ssize(weights); ++id) {
        CAPTURE(id);
        const double p = weights[id] / total;
        CHECK_THAT(static_cast<double>(std::ranges::count(tokens, id)),
                   WithinAbs(count * p, 4 * std::sqrt(count * p * (1 - p))));
    }
}

} // namespace

TEST_CASE("tokens are drawn as often as the filters leave them likely") {
    SamplingOptions options = no_filters();
    SECTION("no filter") {
        check_frequencies(options, {2, 8, 1, 5, 4});
    }
    SECTION("a temperature of 0.5 squares the probabilities") {
        options.temperature = 0.5f;
        check_frequencies(options, {4, 64, 1, 25, 16});
    }
    SECTION("top-k") {
        options.top_k = 3;
        check_frequencies(options, {0, 8, 0, 5, 4});
    }
    SECTION("top-p keeps the token that crosses it") {
        options.top_p = 0.66f;
        check_frequencies(options, {0, 8, 0, 5, 4});
        options.top_p = 0.64f;
        check_frequencies(options, {0, 8, 0, 5, 0});
    }
    SECTION("top-p counts among what top-k left") {
        options.top_k = 3;
        options.top_p = 0.75f; // two tokens have 13/17, though only 13/20 of all
        check_frequencies(options, {0, 8, 0, 5, 0});
    }
    SECTION("min-p is relative to the best") {
        options.min_p = 0.2f;
        check_frequencies(options, {2, 8, 0, 5, 4});
    }
    SECTION("the temperature comes after the filters") {
        options.temperature = 0.5f;
        options.top_p = 0.8f;
        options.min_p = 0.45f;
        check_frequencies(options, {0, 64, 0, 25, 16});
    }
    SECTION("the best survives any filter") {
        options.top_p = 0;
        options.min_p = 2;
        check_frequencies(options, {0, 1, 0, 0, 0});
    }
    SECTION("a banned token takes no place in top-k") {
        options.top_k = 2;
        options.banned = {1};
        check_frequencies(options, {0, 0, 0, 5, 4});
    }
}

TEST_CASE("the seed decides the draws") {
    SamplingOptions options = no_filters();
    const std::vector<int32_t> first = draws(options, 50);
    CHECK(draws(options, 50) == first);
    ++options.seed;
    CHECK(draws(options, 50) != first);
}

TEST_CASE("a seed gives the tokens that sorting the whole vocabulary gives") {
    const SamplingOptions options = GENERATE(values<SamplingOptions>({
        {.seed = 1},
        {.top_k = 0, .seed = 2},
        {.temperature = 3, .top_k = 0, .top_p = 1, .min_p = 0, .seed = 3},
        {.temperature = 2, .top_k = 300, .top_p = 0.999f, .min_p = 0, .seed = 4},
        {.repeat_penalty = 1.5f, .repeat_window = 7, .seed = 5},
        {.seed = 6, .presence_penalty = 1, .frequency_penalty = 0.5f},
    }));
    std::mt19937 noise;
    std::mt19937 random(options.seed);
    std::vector<int32_t> text = {0, 1, 2, 1};
    std::vector<float> logits(700);
    Sampler sampler(options, 700, text);
    for (int step = 0; step < 100; ++step) {
        // The first few tokens are the likely ones, and many logits are equal.
        for (size_t id = 0; id < logits.size(); ++id) {
            logits[id] = static_cast<float>(noise() % 64) / 4 - (id < 10 ? 2 : 14);
        }
        const Sampled sampled = sample_on_host(sampler.next(), {{}, logits});
        CAPTURE(options.seed, step);
        REQUIRE(sampled.token == draw_by_sorting(options, logits, text, 4, random));
        sampler.accept(sampled, text);
        text.push_back(sampled.token);
    }
}

TEST_CASE("a temperature of 0 takes the best, and the lower id among equals") {
    CHECK(draws({.temperature = 0}, 20, {1, 3, 3, 2}) == std::vector(20, 1));
}

TEST_CASE("the penalty lowers each recent token once, whatever the sign of its logit") {
    const auto choice = [](const std::vector<float> &logits, const std::vector<int32_t> &history) {
        return draws({.temperature = 0, .repeat_penalty = 2, .repeat_window = 3}, 1, logits,
                     history)[0];
    };
    CHECK(choice({4, 2.1f}, {0}) == 1);
    CHECK(choice({4, 1.9f}, {0, 0, 0}) == 0);
    CHECK(choice({-1, -1.9f}, {0}) == 1);
    CHECK(choice({-1, -2.1f}, {0}) == 0);
    CHECK(choice({4, 3, 0}, {0, 2, 2}) == 1);
    CHECK(choice({4, 3, 0}, {0, 2, 2, 2}) == 0);
}

TEST_CASE("presence counts a chosen token once, frequency each time, and neither the prompt") {
    const auto choices = [](const SamplingOptions &options) {
        return draws(options, 5, {3, 2.1f, 1.5f}, {0, 0, 0});
    };
    CHECK(choices({.temperature = 0, .presence_penalty = 1}) == std::vector{0, 1, 0, 0, 0});
    CHECK(choices({.temperature = 0, .frequency_penalty = 1}) == std::vector{0, 1, 0, 2, 1});
    CHECK(choices({.temperature = 0, .biases = {{0, -1}, {2, 0.7f}}}) == std::vector(5, 2));
}

TEST_CASE("the candidates that a sampler asks for give the draws of all the logits") {
    SamplingOptions options = no_filters();
    options.top_k = 2;
    options.banned = {3};
    Sampler sampler(options, 5, {});
    REQUIRE(options.candidates_needed() == 3);

    const float top_three[] = {
        1, 3, 4, five_logits[1], five_logits[3], five_logits[4], std::log(20.0f)};
    std::vector<int32_t> tokens(100);
    std::ranges::generate(tokens, [&] {
        const Sampled sampled = sample_on_host(sampler.next(), {top_three, {}});
        sampler.accept(sampled, {});
        return sampled.token;
    });
    CHECK(tokens == draws(options, 100));

    CHECK(SamplingOptions{.repeat_penalty = 1.1f}.candidates_needed() == SIZE_MAX);
}
