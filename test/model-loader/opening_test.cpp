// How `host` opens and writes models, as a user sees it.
#include <csignal>
#include <cstdio>
#include <set>
#include <sstream>

#include <unistd.h>

#include "host_runs.hpp"
#include "memory_lock.hpp"
#include "model_files.hpp"
#include "tiny_model.hpp"

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr bool is_sanitized = true;
#else
constexpr bool is_sanitized = false;
#endif

#define SKIP_UNDER_SANITIZERS()                                                                    \
    SKIP_UNLESS(!is_sanitized, "sanitizers take over the address space and the C library")

namespace backplane::test {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

const Words one_plugin = {plugin_path("cpu-baseline")};
const Words within_a_gibibyte = {"prlimit", "--as=1073741824"};

RunOptions with_shim(std::map<std::string, std::string> environment) {
    environment["LD_PRELOAD"] = build_path("test/lib/file-shim.so");
    return {.environment = std::move(environment)};
}

struct Tiny {
    TemporaryDirectory directory;
    fs::path path = directory / "tiny.gguf";

    Tiny() { write_gguf(tiny_model(), path); }

    Words command() const {
        return {"run", "-m", path, "-p", "abc", "-n", "8", "--temp", "0", "-t", "1", "--json"};
    }

    RunResult run(const Words &more = {}, const RunOptions &options = {}) const {
        return run_host_with(one_plugin, joined(command(), more), options);
    }

    ptrdiff_t file_count() const {
        return std::distance(fs::directory_iterator(directory.path()), {});
    }
};

} // namespace

TEST_CASE("every model of the test data gives its tokens: mapped, read, and copied to GGUF") {
    SKIP_WITHOUT_TEST_DATA();
    const TemporaryDirectory directory;
    const fs::path copy = directory / "copy.gguf";
    const Json models = Json::parse(read_file(data_path("expected.json"))).at("models");
    REQUIRE_FALSE(models.empty());
    for (const Json &entry : models) {
        const fs::path path = data_path(entry.at("path").get<std::string>());
        CAPTURE(path);
        const Json description = output_of(run_host({"inspect", path, "--json"}));
        for (const char *field : {"format", "version", "parts"}) {
            CHECK(description.at(field) == entry.at(field));
        }
        std::set<std::string> types;
        for (const Json &tensor : description.at("tensors")) {
            types.insert(tensor.at("type").get<std::string>());
        }
        CHECK(Json(types) == entry.at("tensor_types"));

        REQUIRE(run_host({"quantize", path, copy, "copy"}).status == 0);
        CHECK(load_model(copy).container() == "gguf v3");

        auto stable = entry.at("expected_ids").get<std::vector<int>>();
        stable.resize(entry.at("stable_tokens").get<size_t>());
        for (const Words &model : {Words{path}, Words{path, "--no-mmap"}, Words{copy}}) {
            CAPTURE(model);
            const Json result = output_of(run_host_with(
                cpu_plugins,
                joined({"run", "-p", entry.at("prompt"), "-n", std::to_string(stable.size()),
                        "--temp", "0", "-t", "1", "--json", "-m"},
                       model)));
            CHECK(result.at("prompt_tokens") == entry.at("prompt_ids"));
            CHECK(result.at("tokens") == stable);
            CHECK(result.at("text") == entry.at("stable_text"));
        }
    }
}

TEST_CASE("what is no model gets its cause and its fix, in a second and a gibibyte") {
    SKIP_UNDER_SANITIZERS();
    const Tiny tiny;
    const std::string whole = read_file(tiny.path);
    const auto part = [](uint16_t index, int32_t tensor_count) {
        return GgufBytes().part(index, 2, tensor_count).tensor("w", {1}, {1}).file();
    };
    const auto many = bytes_of(uint64_t{1} << 40);
    const auto type_is = [](const char *type) {
        return GgufBytes().key("general.type", 8, gguf_string(type)).file();
    };
    write_file(tiny.directory / "other-00002-of-00002.gguf", part(1, 7));

    // The name, the bytes, the cause and the fix.
    const std::vector<std::array<std::string, 4>> cases = {
        {"a.gguf", "", "is empty", "download it again"},
        {"a.gguf", "<!DOCTYPE html>\n<html>", "HTML", "backplane pull"},
        {"a.gguf", "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n",
         "Git LFS pointer", "git lfs pull"},
        {"a.pth", "PK\x03\x04 data.pkl", "PyTorch", "safetensors or GGUF"},
        {"a.bin", "\x80\x04\x95 torch", "pickle", "safetensors or GGUF"},
        {"a.bin", "algg" + bytes_of(1), "LoRA adapter", "--lora"},
        {"a.gguf", type_is("adapter"), "LoRA adapter", "--lora"},
        {"adapter_model.safetensors", gguf_string("{}"), "LoRA adapter", "--lora"},
        {"lora/adapter_config.json", "{}", "LoRA adapter", "--lora"},
        {"a.gguf", type_is("mmproj"), "encoder", "its language model"},
        {"a.bin", "lmgg" + bytes_of(51865) + bytes_of(1500) + bytes_of(384), "Whisper",
         "whisper.cpp"},
        {"a.gz", "\x1f\x8b\x08", "compressed", "unpack it"},
        {"a.gguf", std::string(999, '\0'), "zeros", "download it again"},
        {"a.gguf", whole.substr(0, 9000), "9000 bytes of the " + std::to_string(whole.size()),
         "download it again"},
        {"lone-00001-of-00002.gguf", part(0, 2), "part 2 of 2 is missing",
         "download lone-00002-of-00002.gguf"},
        {"other-00001-of-00002.gguf", part(0, 2), "does not belong", "parts of one model"},
        {"a.gguf", "GGUF" + bytes_of(3) + many + many, "1099511627776 tensors",
         "download it again"},
        {"a.gguf", GgufBytes().key("k", 9, bytes_of(8) + many).file(), "damaged",
         "download it again"},
        {"a.bin", LegacyBytes{.uncounted_tokens = 1 << 30}.file(), "1073741828 tokens", "as GGUF"},
    };
    for (const auto &[name, bytes, cause, fix] : cases) {
        write_file(tiny.directory / name, bytes);
        const fs::path model = tiny.directory / name.substr(0, name.find('/'));
        const RunResult result =
            run_host_with(one_plugin, {"run", "-m", model, "-p", "a"},
                          {.launcher = joined(within_a_gibibyte, {"--cpu=1"})});
        CHECK(result.status == 1);
        CHECK_THAT(result.err, has_text(cause) && has_text(fix) && has_text(model.filename()));
    }
}

TEST_CASE_METHOD(Tiny, "loading names the container, and reads a file that it cannot map") {
    SKIP_UNDER_SANITIZERS();
    const RunResult mapped = run();
    CHECK_THAT(mapped.err, has_text("tiny.gguf: gguf v3\n"));
    fs::resize_file(path, uint64_t{2} << 30); // with a hole, which takes no space
    CHECK(output_of(run({}, {.launcher = within_a_gibibyte})).at("tokens") ==
          output_of(mapped).at("tokens"));
}

TEST_CASE_METHOD(Tiny, "a slow load gives the same tokens, and shows progress only on a terminal") {
    SKIP_UNDER_SANITIZERS();
    const RunOptions slow = with_shim({{"SHIM_READ_MILLISECONDS", "20"}});
    const RunResult piped = run({"--no-mmap"}, slow);
    CHECK(output_of(piped).at("tokens") == output_of(run()).at("tokens"));
    CHECK_THAT(piped.err, !has_text("\r"));

    std::string line = "'" + build_path("bin/host").string() + "'";
    for (const std::string &word : joined(command(), {"--no-mmap", "--plugin-dir", directory.path(),
                                                      "--plugin", one_plugin[0]})) {
        line += " '" + word + "'";
    }
    const RunResult on_terminal = run_program({"script", "-qec", line, "/dev/null"}, slow);
    CHECK(on_terminal.status == 0);
    CHECK_THAT(on_terminal.out, has_text("100% loading tiny.gguf\r\033[K"));
}

TEST_CASE_METHOD(Tiny, "where memory cannot be locked, one warning gives the limit and the size") {
    SKIP_UNDER_SANITIZERS();
    Words launcher = {"prlimit", "--memlock=65536"};
    if (geteuid() == 0) { // no limit holds for root while it has this capability
        launcher =
            joined(launcher, {"setpriv", "--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock"});
    }
    const RunResult result = run({"--mlock"}, {.launcher = launcher});
    CHECK(output_of(result).at("tokens") == output_of(run()).at("tokens"));
    CHECK_THAT(result.err, has_text("warning: --mlock: cannot lock ") &&
                               has_text("iB in memory: the limit is 64 KiB") &&
                               has_text("ulimit -l"));
    CHECK(result.err.find("--mlock") == result.err.rfind("--mlock"));
}

TEST_CASE_METHOD(Tiny, "locking takes in the weights in place, and what has been allocated") {
    SKIP_UNDER_SANITIZERS();
    const Model model = load_model(path);
    const Tensor &tensor = tensor_named(model, "output.weight");
    const std::vector<char> copy(1 << 20, 1);
    bool is_complete = false;
    const auto failure =
        lock_in_memory({{tensor.mapping, tensor.byte_count()}},
                       [&](uint64_t done, uint64_t total) { is_complete = done == total; });
    SKIP_UNLESS(!failure, *failure);
    CHECK(is_complete);

    const std::string regions = read_file("/proc/self/smaps");
    const auto is_locked = [&](const void *pointer) {
        std::istringstream lines(regions);
        bool holds_it = false;
        for (std::string line; std::getline(lines, line);) {
            uintptr_t start = 0;
            uintptr_t end = 0;
            if (std::sscanf(line.c_str(), "%lx-%lx", &start, &end) == 2) {
                const auto address = reinterpret_cast<uintptr_t>(pointer);
                holds_it = start <= address && address < end;
            } else if (holds_it && line.starts_with("VmFlags:")) {
                return line.find(" lo ") != std::string::npos;
            }
        }
        return false;
    };
    CHECK(is_locked(tensor.mapping));
    CHECK(is_locked(copy.data()));
    CHECK_FALSE(is_locked(tensor_named(model, "blk.1.ffn_up.weight").mapping));
}

TEST_CASE_METHOD(Tiny, "quantizing that is killed, interrupted or out of space leaves nothing") {
    SKIP_UNDER_SANITIZERS();
    const fs::path output = directory / "out.gguf";
    const Words quantize = {"quantize", path, output, "Q8_0"};
    const auto signalled = [&](int signal, const char *needs_names) {
        return run_host(quantize, with_shim({{"SHIM_SIGNAL", std::to_string(signal)},
                                             {"SHIM_NEEDS_NAMES", needs_names}}))
            .status;
    };
    write_file(output, "older");
    CHECK(signalled(SIGKILL, "0") == 128 + SIGKILL);
    CHECK(signalled(SIGTERM, "1") == 128 + SIGTERM);
    const RunResult full = run_host(quantize, {.launcher = {"prlimit", "--fsize=9000"}});
    CHECK(full.status == 1);
    CHECK_THAT(full.err, has_text("out.gguf: cannot write it"));
    CHECK(read_file(output) == "older");
    CHECK(file_count() == 2);

    CHECK(signalled(0, "1") == 0);
    CHECK(load_model(output).tensors.size() == load_model(path).tensors.size());
    CHECK(file_count() == 2);
}

} // namespace backplane::test
