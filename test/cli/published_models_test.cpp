// Models as they are downloaded from Hugging Face, against the library that they were made for.
//
// The expected ids are from transformers 5.27.1 with torch 2.16.0, in float32 on a CPU:
// model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=16, do_sample=False).
#include "host_runs.hpp"

using namespace backplane::test;

namespace {

constexpr std::string_view downloads = BACKPLANE_TEST_DOWNLOADS;

void check_greedy_tokens(const std::string &repository, const std::string &prompt,
                         const std::vector<int> &prompt_ids, const std::vector<int> &expected) {
    CAPTURE(prompt);
    const nlohmann::json result =
        output_of(run_host_with(cpu_plugins, {"run", "-hf", repository, "-p", prompt, "-n", "16",
                                              "--temp", "0", "--json"}));
    CHECK(result["prompt_tokens"] == prompt_ids);
    CHECK(result["tokens"] == expected);
}

} // namespace

TEST_CASE("GPT-2 gives transformers' greedy tokens") {
    SKIP_UNLESS(downloads != "OFF", "BACKPLANE_TEST_DOWNLOADS is OFF");
    const std::string gpt2 = "openai-community/gpt2";
    check_greedy_tokens(
        gpt2, "The capital of France is", {464, 3139, 286, 4881, 318},
        {262, 3139, 286, 262, 4141, 2066, 11, 290, 262, 3139, 286, 262, 4141, 2066, 318, 262});
    check_greedy_tokens(
        gpt2, "In 1969, astronauts first walked on", {818, 16450, 11, 26835, 717, 6807, 319},
        {262, 8824, 13, 198, 198, 464, 717, 34737, 4365, 284, 262, 8824, 373, 287, 16450, 13});
}

TEST_CASE("SmolLM2 gives transformers' greedy tokens") {
    SKIP_UNLESS(downloads == "ALL", "BACKPLANE_TEST_DOWNLOADS is not ALL");
    const std::string smollm2 = "HuggingFaceTB/SmolLM2-135M-Instruct";
    check_greedy_tokens(
        smollm2, "The capital of France is", {504, 3575, 282, 4649, 314},
        {7042, 30, 7042, 314, 260, 3995, 2240, 281, 4649, 284, 260, 3575, 282, 260, 3432, 6151});
    check_greedy_tokens(
        smollm2, "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n",
        {1, 4093, 198, 4898, 314, 260, 6376, 4461, 47, 2, 198, 1, 520, 9531, 198},
        {504, 6376, 4461, 314, 253, 966, 282, 260, 970, 653, 3497, 13461, 260, 2380, 4461, 30});
}
