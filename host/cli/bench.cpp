// host bench: the speed of prompts and of generation, counted as llama-bench counts it. Loading,
// tokenizing and filling the cache to its depth are not timed, and each test is warmed up first.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include <fmt/core.h>

#include "commands.hpp"
#include "engine_flags.hpp"
#include "json_output.hpp"
#include "llama_options.hpp"
#include "process.hpp"
#include "stopwatch.hpp"
#include "words.hpp"

namespace backplane {
namespace {

struct Test {
    uint32_t prompt = 0;
    uint32_t generated = 0;
    uint32_t depth = 0;
    uint32_t sequences = 1;
};

struct Speed {
    double mean;
    double deviation;
    ExpertCounts experts;
};

void add_list(CommandLine &line, const char *names, std::vector<uint32_t> &target,
              const char *help) {
    line.add({names, "N,...", help, [&target](const std::string &text) {
                  target.clear();
                  for (const std::string &number : split_list(text, ',')) {
                      target.push_back(CommandLine::parse_value<uint32_t>(number));
                      if (target.back() > 1 << 24) {
                          throw UsageError("'" + number + "' is out of range");
                      }
                  }
              }});
}

class Bench {
public:
    explicit Bench(Engine &engine) : engine_(engine) {}

    Speed measure(const Test &test, uint32_t repeats) {
        if (test.depth != filled_.depth || test.sequences != filled_.sequences) {
            rewind(filled_.sequences, 0);
            prefill(test.sequences, test.depth);
            filled_ = test;
        }
        run({test.prompt, std::min(test.generated, 2U), test.depth, test.sequences});

        const ExpertCounts before = engine_.expert_counts();
        std::vector<double> speeds;
        for (uint32_t repeat = 0; repeat < repeats; ++repeat) {
            speeds.push_back((test.prompt + test.generated) * test.sequences / run(test));
        }
        const double mean = std::reduce(speeds.begin(), speeds.end()) / repeats;
        double squares = 0;
        for (const double speed : speeds) {
            squares += (speed - mean) * (speed - mean);
        }
        return {mean, repeats > 1 ? std::sqrt(squares / (repeats - 1)) : 0,
                engine_.expert_counts().since(before)};
    }

private:
    double run(const Test &test) {
        Stopwatch stopwatch;
        prefill(test.sequences, test.prompt);
        decode(test.sequences, test.generated);
        const double seconds = stopwatch.lap();
        rewind(test.sequences, test.depth);
        return seconds;
    }

    int32_t random_token() { return static_cast<int32_t>(random_() % engine_.vocabulary_size()); }

    std::vector<int32_t> random_tokens(uint32_t count) {
        std::vector<int32_t> tokens(count);
        std::ranges::generate(tokens, [&] { return random_token(); });
        return tokens;
    }

    void prefill(uint32_t sequences, uint32_t count) {
        for (uint32_t sequence = 0; count > 0 && sequence < sequences; ++sequence) {
            engine_.prefill(sequence, random_tokens(count));
        }
    }

    // Makes the calls that the scheduler makes for greedy requests, a step ahead where that pays.
    // Otherwise the tokens are random, since a text that loops would choose the same few experts.
    void decode(uint32_t sequences, uint32_t steps) {
        std::vector<int32_t> tokens = random_tokens(sequences);
        std::vector<Feed> feeds;
        for (uint32_t sequence = 0; sequence < sequences; ++sequence) {
            feeds.push_back({sequence, {&tokens[sequence], 1}});
        }
        const bool runs_ahead = engine_.can_run_ahead();
        for (uint32_t step = 0; step < steps; ++step) {
            engine_.start(feeds);
            if (runs_ahead && step != 0) {
                engine_.wait();
            }
            engine_.sample_greedily();
            if (!runs_ahead || step + 1 == steps) {
                engine_.wait();
            }
            for (uint32_t row = 0; row < sequences; ++row) {
                tokens[row] = runs_ahead ? BP_PREVIOUS_CHOICE(row) : random_token();
            }
        }
    }

    // A recurrent state or a window that has moved on is filled again.
    void rewind(uint32_t sequences, uint32_t length) {
        for (uint32_t sequence = 0; sequence < sequences; ++sequence) {
            if (engine_.truncate(sequence, length) < length) {
                engine_.prefill(sequence, random_tokens(length));
            }
        }
    }

    Engine &engine_;
    Test filled_;
    std::mt19937 random_;
};

} // namespace

void bench_command(CommandLine &line) {
    EngineFlags flags(line, /*generates=*/false);
    std::vector<uint32_t> prompts{512};
    std::vector<uint32_t> generations{128};
    std::vector<uint32_t> depths{0};
    std::vector<uint32_t> sequence_counts{1};
    uint32_t repeats = 5;
    add_list(line, "-p,--n-prompt", prompts, "Tokens of prompt; 0 for no such test (default: 512)");
    add_list(line, "-n,--n-gen", generations,
             "Tokens to generate; 0 for no such test (default: 128)");
    add_list(line, "-d,--n-depth", depths, "Tokens already in each sequence (default: 0)");
    add_list(line, "-np,--parallel", sequence_counts, "Sequences; speeds are totals (default: 1)");
    line.option("-r,--repetitions", "N", repeats, "Repeats of each test (default: 5)");
    add_llama_options(line);
    line.parse();

    std::vector<Test> tests;
    for (const uint32_t sequences : sequence_counts) {
        for (const uint32_t depth : depths) {
            for (const uint32_t prompt : prompts) {
                tests.push_back({prompt, 0, depth, sequences});
            }
            for (const uint32_t generated : generations) {
                tests.push_back({0, generated, depth, sequences});
            }
        }
    }
    std::erase_if(tests,
                  [](const Test &t) { return t.prompt + t.generated == 0 || t.sequences == 0; });
    if (tests.empty() || repeats == 0) {
        throw UsageError("there is nothing to measure: -r, -np, and -p or -n must be above 0");
    }
    for (const Test &test : tests) {
        EngineOptions &options = flags.options;
        options.context = std::max(options.context, test.depth + test.prompt + test.generated);
        options.sequences = std::max(options.sequences, test.sequences);
    }

    const Model model = flags.model.load();
    RunningModel running = flags.start(model);
    Bench bench(running.engine());
    Json rows = Json::array();
    for (const Test &test : tests) {
        const Speed speed = bench.measure(test, repeats);
        rows.push_back({{"n_prompt", test.prompt},
                        {"n_gen", test.generated},
                        {"n_depth", test.depth},
                        {"n_seq", test.sequences},
                        {"avg_ts", speed.mean},
                        {"stddev_ts", speed.deviation}});
        std::string hits;
        if (speed.experts.hits + speed.experts.misses != 0) {
            rows.back()["expert_hit_rate"] = speed.experts.hit_rate();
            hits = fmt::format("  experts hit {:.1f}%, {} replaced", 100 * speed.experts.hit_rate(),
                               speed.experts.fills);
        }
        if (!flags.common.json) {
            fmt::print(results(),
                       "{:<8} {:>5}  depth {:>6}  sequences {:>3}  {:>10.2f} ± {:.2f} tokens/s{}\n",
                       test.prompt > 0 ? "prompt" : "generate", test.prompt + test.generated,
                       test.depth, test.sequences, speed.mean, speed.deviation, hits);
        }
    }
    if (flags.common.json) {
        print_json(rows);
    }
    running.finish();
}

} // namespace backplane
