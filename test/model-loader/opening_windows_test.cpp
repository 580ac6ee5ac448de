// How `host` opens, locks and writes models on Windows.
#include <fstream>

#include "file.hpp"
#include "gguf_writer.hpp"
#include "host_runs.hpp"
#include "memory_lock.hpp"
#include "model_files.hpp"
#include "tiny_model.hpp"

namespace backplane::test {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

void check_stable_tokens(const Words &flags) {
    const TemporaryDirectory directory;
    const Path folder = directory / "мои модели 模型 🦙";
    const Json models = Json::parse(read_file(data_path("expected.json"))).at("models");
    REQUIRE_FALSE(models.empty());
    for (const Json &entry : models) {
        const std::string path = entry.at("path");
        CAPTURE(path);
        for (const std::string file : entry.at("files")) {
            write_file(folder / file, read_file(data_path(file)));
        }
        auto stable = entry.at("expected_ids").get<std::vector<int>>();
        stable.resize(entry.at("stable_tokens").get<size_t>());
        const RunResult run = run_host_with(
            cpu_plugins, joined({"run", "-m", folder / path, "-p", entry.at("prompt"), "-n",
                                 std::to_string(stable.size()), "--temp", "0", "-t", "1", "--json"},
                                flags));
        const Json result = output_of(run);
        CHECK(result.at("prompt_tokens") == entry.at("prompt_ids"));
        CHECK(result.at("tokens") == stable);
        CHECK(result.at("text") == entry.at("stable_text"));
        CHECK_THAT(run.err, has_text(folder.string()) && !has_text("--mlock"));
    }
}

Json tokens_of(const Path &model, const Words &flags = {}) {
    const Words command = {"run", "-m", model, "-p", "abc", "-n", "8", "--temp", "0", "--json"};
    return output_of(
        run_host_with({plugin_path("cpu-baseline")}, joined(command, flags)))["tokens"];
}

TEST_CASE("every model of the test data gives its tokens from a foreign folder, mapped") {
    SKIP_WITHOUT_TEST_DATA();
    check_stable_tokens({});
}

TEST_CASE("every model of the test data gives its tokens from a foreign folder, read") {
    SKIP_WITHOUT_TEST_DATA();
    check_stable_tokens({"--no-mmap"});
}

TEST_CASE("every model of the test data gives its tokens from a foreign folder, locked") {
    SKIP_WITHOUT_TEST_DATA();
    // Wine is bound by `ulimit -l`. This is more than any of the models takes.
    const std::vector<char> room(64 << 20);
    uint64_t done = 0;
    uint64_t total = 0;
    const auto failure = lock_in_memory({}, [&](uint64_t so_far, uint64_t all) {
        done = so_far;
        total = all;
    });
    SKIP_UNLESS(!failure, *failure);
    CHECK(done == total);
    CHECK(total > room.size());
    check_stable_tokens({"--mlock"});
}

TEST_CASE("weights that lie beyond 4 GiB are written, mapped and read") {
    const TemporaryDirectory directory;
    const Model model = tiny_model();
    write_gguf(model, directory / "small.gguf");

    // It is never written, and so takes no space where files can have holes.
    std::vector<Tensor> tensors = {
        {.name = "filler", .type = BP_TYPE_F32, .shape = {1 << 15, (1 << 15) + 1}}};
    tensors.insert(tensors.end(), model.tensors.begin(), model.tensors.end());
    const Path large = directory / "large.gguf";
    GgufWriter writer(large, model.metadata, tensors);
    for (size_t index = 1; index < tensors.size(); ++index) {
        const std::string bytes = stored_bytes(tensors[index]);
        writer.write(index, 0, std::as_bytes(std::span(bytes)));
    }
    writer.commit();
    REQUIRE(fs::file_size(large) > uint64_t{4} << 30);

    const Model mapped = load_model(large);
    const auto expected = stored_bytes(model.tensors.back());
    REQUIRE(mapped.tensors.back().mapping != nullptr);
    CHECK(std::memcmp(mapped.tensors.back().mapping, expected.data(), expected.size()) == 0);
    CHECK(tokens_of(large) == tokens_of(directory / "small.gguf"));
    CHECK(tokens_of(large, {"--no-mmap"}) == tokens_of(directory / "small.gguf"));
}

TEST_CASE("a file that cannot be used is named, with the system's own message") {
    const TemporaryDirectory directory;
    const Path absent = directory / "нет.gguf";
    CHECK_THAT(run_host({"inspect", absent}).err,
               has_text(absent.string() + ": cannot open it: ") && has_text(" (Windows error 2)") &&
                   !has_text("it: (Windows"));
    CHECK_THAT(run_host({"inspect", "NUL"}).err, has_text("not a regular file"));

    write_gguf(tiny_model(), directory / "in.gguf");
    CHECK_THAT(run_host({"quantize", directory / "in.gguf", absent / "out.gguf", "f16"}).err,
               has_text("cannot create it: ") && has_text(" (Windows error 3)"));
    CHECK_THAT(run_host({"quantize", directory / "in.gguf", "NUL", "f16"}).err,
               has_text("not a regular file"));
}

TEST_CASE("nobody can write to a file that is in use") {
    const TemporaryDirectory directory;
    const Path path = directory / "model.gguf";
    write_file(path, "model");
    const InputFile file(path, GENERATE(true, false));
    CHECK_FALSE(std::fstream(std::filesystem::path(path), std::ios::in | std::ios::out).is_open());
    CHECK(file.read_text(0, 5) == "model");
}

TEST_CASE("an older file is replaced only by a whole one") {
    const TemporaryDirectory directory;
    const Path path = directory / "файл";
    const std::string newer = "newer";
    write_file(path, "older");
    for (const bool is_committed : {false, true}) {
        {
            OutputFile file(path);
            file.write(0, std::as_bytes(std::span(newer)));
            if (is_committed) {
                file.commit();
            }
        }
        CHECK(read_file(path) == (is_committed ? "newer" : "older"));
        CHECK(std::distance(fs::directory_iterator(directory.path()), {}) == 1);
    }
}

} // namespace
} // namespace backplane::test
