// Backplane's half of mask_bench.py, which gives it the schemas and reads its results.
//
// Each line of the input is {"schema": TEXT, "instances": [[TOKEN...]...]}. Each line of the output
// has the error or the verdicts, and the nanoseconds of this thread that each mask took.
#include <ctime>
#include <iostream>

#include <nlohmann/json.hpp>

#include "grammar.hpp"
#include "model.hpp"

using namespace backplane;

namespace {

int64_t thread_nanoseconds() {
    timespec now{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

bool allows(Constraint &constraint, int32_t token) {
    return (constraint.mask()[token / 32] >> (token % 32) & 1) != 0;
}

// Each time covers one mask and the step past one token, for all the answers together.
bool follow(const Grammar &grammar, const std::vector<int32_t> &tokens, size_t answer_count,
            std::vector<int64_t> &times) {
    std::vector<std::unique_ptr<Constraint>> answers(answer_count);
    std::ranges::generate(answers, [&] { return grammar.start(); });
    for (const int32_t token : tokens) {
        const int64_t start = thread_nanoseconds();
        bool is_allowed = true;
        for (const auto &answer : answers) {
            is_allowed = allows(*answer, token);
            if (is_allowed) {
                answer->accept(token);
            }
        }
        times.push_back(thread_nanoseconds() - start);
        if (!is_allowed) {
            return false;
        }
    }
    return true;
}

} // namespace

int main(int argc, char **argv) {
    if (argc != 3) {
        std::cerr << "usage: mask-bench VOCABULARY.gguf ANSWERS\n";
        return 2;
    }
    const Tokenizer tokenizer(load_model(argv[1]).metadata);
    const int32_t end_tokens[] = {tokenizer.eos().value()};
    const GrammarCompiler compiler(tokenizer, end_tokens, tokenizer.size());
    for (std::string line; std::getline(std::cin, line);) {
        const auto input = nlohmann::json::parse(line);
        nlohmann::json output = {{"accepted", nlohmann::json::array()}};
        std::vector<int64_t> times;
        try {
            const int64_t start = thread_nanoseconds();
            const auto grammar = compiler.compile({.text = input["schema"]});
            output["compile"] = thread_nanoseconds() - start;
            for (const auto &tokens : input["instances"]) {
                output["accepted"].push_back(follow(*grammar, tokens, std::stoul(argv[2]), times));
            }
        } catch (const std::invalid_argument &error) {
            output["error"] = error.what();
        }
        output["masks"] = times;
        std::cout << output.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace)
                  << std::endl;
    }
}
