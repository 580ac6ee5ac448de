// A model whose file changes while it is in use gives the same results, or an error that names it.
#include <csignal>
#include <fstream>

#include "engine.hpp"
#include "file.hpp"
#include "quantizer.hpp"
#include "seeded_model.hpp"
#include "test_devices.hpp"
#include "testing.hpp"
#include "tiny_model.hpp"

namespace backplane::test {
namespace {

namespace fs = std::filesystem;
using Change = void (*)(const fs::path &);

void write_in_place(const fs::path &path) {
    std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
    file.seekp(-1000, std::ios::end) << std::string(1000, '=');
}

void write_and_restore_time(const fs::path &path) {
    const auto time = fs::last_write_time(path);
    // A clock of coarse ticks may need several rounds to tell this change from the one before.
    for (const auto start = fs::file_time_type::clock::now();
         fs::file_time_type::clock::now() - start < std::chrono::milliseconds(20);) {
        write_in_place(path);
        fs::last_write_time(path, time);
    }
}

void cut(const fs::path &path) {
    fs::resize_file(path, 0);
}

// The last page stays mapped, and gives zeros without a signal.
void cut_a_little(const fs::path &path) {
    fs::resize_file(path, fs::file_size(path) - 4);
}

const std::vector<Change> harmful_changes = {write_in_place, write_and_restore_time, cut,
                                             cut_a_little};

struct InUse : TestDevices {
    TemporaryDirectory directory;
    fs::path path = directory / "model.gguf";
    fs::path file = path; // which holds the weights
    const std::vector<int32_t> prompt = {4, 5, 6};

    void write(const std::string &format) {
        if (format == "folder") {
            path = directory.path();
            file = directory / "model.safetensors";
            write_seeded_folder(case_config("qwen3"), path);
        } else if (format == "tied q8_0") { // The CPU repacks every weight of this.
            quantize(seeded_case("qwen2"), path, {.type = BP_TYPE_Q8_0});
        } else {
            write_gguf(tiny_model(), path);
        }
        fs::last_write_time(file, fs::last_write_time(file) - std::chrono::hours(1));
    }

    Engine start(const Model &model) const { return {model, cpu(), {.context = 64, .threads = 2}}; }

    std::vector<float> logits(Engine &engine) const {
        engine.truncate(0, 0);
        const Prediction prediction = engine.prefill(0, prompt, Logits::all);
        return {prediction.logits().begin(), prediction.logits().end()};
    }

    auto names_the_file() const { return has_text(file.string() + ": the file was overwritten"); }
};

} // namespace

TEST_CASE_METHOD(InUse, "a step fails once the file of its mapped weights has changed") {
    write(GENERATE("gguf", "folder"));
    const Model model = load_model(path);
    Engine engine = start(model);
    logits(engine);
    GENERATE(from_range(harmful_changes))(file);
    CHECK_THROWS_WITH(logits(engine), names_the_file());
    CHECK_THROWS_WITH(logits(engine), names_the_file());
}

TEST_CASE_METHOD(InUse, "a quantized model that is larger than memory depends on its file") {
    write("tied q8_0");
    const Model model = load_model(path);

    // This gives every weight the hint that placement gives when memory is short.
    std::vector<Device> devices = cpu();
    static const bp_plugin *real = nullptr;
    real = devices[0].plugin;
    bp_plugin table = *real;
    table.create_weight = [](bp_session *session, const bp_weight_info *info,
                             const bp_weight_source *source, bp_weight **weight, bp_error *error) {
        bp_weight_info hinted = *info;
        hinted.hints = BP_WEIGHT_KEEP_IN_PLACE;
        return real->create_weight(session, &hinted, source, weight, error);
    };
    devices[0].plugin = &table;

    Engine engine(model, devices, {.context = 64, .threads = 2});
    logits(engine);
    cut(file);
    CHECK_THROWS_WITH(logits(engine), names_the_file());
}

TEST_CASE_METHOD(InUse, "a step that is under way when the file changes gives no result") {
    write("gguf");
    const Model model = load_model(path);
    Engine engine = start(model);
    const Feed feed{0, prompt};
    engine.submit({&feed, 1}, Logits::all);
    GENERATE(from_range(harmful_changes))(file);
    CHECK_THROWS_WITH(engine.wait(), names_the_file());
}

TEST_CASE_METHOD(InUse,
                 "a file that changes after its header was read is not loaded or quantized") {
    write(GENERATE("gguf", "folder"));
    const Model model = load_model(path, {.map = GENERATE(true, false)});
    GENERATE(from_range(harmful_changes))(file);
    CHECK_THROWS_WITH(start(model), names_the_file());
    CHECK_THROWS_WITH(quantize(model, directory / "out.gguf", {.type = BP_TYPE_Q8_0}),
                      names_the_file());
    CHECK_FALSE(fs::exists(directory / "out.gguf"));
}

TEST_CASE_METHOD(InUse, "no tensor of a changed file can be read, however it is rearranged") {
    file = directory / "model.safetensors";
    write_seeded_folder(case_config(GENERATE("gpt2", "mixtral", "gpt_oss_mxfp4")),
                        directory.path());
    const Model model = load_model(directory.path());
    cut_a_little(file);
    for (const Tensor &tensor : model.tensors) {
        CAPTURE(tensor.name);
        std::vector<std::byte> bytes(tensor.byte_count());
        CHECK_THROWS_WITH(tensor.read(0, bytes), names_the_file());
    }
}

TEST_CASE_METHOD(InUse, "weights that were all copied outlast any change to their file") {
    const bool is_mapped = GENERATE(true, false);
    write(is_mapped ? "tied q8_0" : "gguf");
    const Model model = load_model(path, {.map = is_mapped});
    Engine engine = start(model);
    const std::vector<float> before = logits(engine);
    for (const Change change : {write_in_place, cut}) {
        change(file);
        CHECK(logits(engine) == before);
    }
}

TEST_CASE_METHOD(InUse,
                 "a mapped file may be read, linked, protected, moved, replaced or removed") {
    static const std::vector<Change> harmless_changes = {
        [](const fs::path &model) { read_file(model); },
        [](const fs::path &model) { fs::create_hard_link(model, model.string() + ".link"); },
        [](const fs::path &model) { fs::permissions(model, fs::perms::owner_read); },
        [](const fs::path &model) { fs::rename(model, model.string() + ".old"); },
        [](const fs::path &model) { write_gguf(tiny_model(128), model); },
        [](const fs::path &model) { fs::remove(model); },
    };
    write("gguf");
    const Model model = load_model(path);
    Engine engine = start(model);
    const std::vector<float> before = logits(engine);
    GENERATE(from_range(harmless_changes))(file);
    CHECK(logits(engine) == before);
}

TEST_CASE_METHOD(InUse, "the mapping of a cut file reads as zeros, and other mappings are kept") {
    write("gguf");
    write_file(directory / "other", "other");
    const InputFile other(directory / "other", true);
    const InputFile model(file, true);
    cut(file);
    CHECK(model.mapping()[model.size() / 2] == std::byte{0});
    CHECK_THROWS_WITH(model.check_unchanged(), names_the_file());
    CHECK(other.mapping()[0] == std::byte{'o'});
    CHECK_NOTHROW(other.check_unchanged());
}

TEST_CASE_METHOD(InUse, "a SIGBUS that is not from a model's file goes where it went before") {
    const std::vector<std::tuple<std::string, std::string, int>> cases = {
        {"default", "fault", 128 + SIGBUS},
        {"default", "send", 128 + SIGBUS},
        {"ignore", "fault", 128 + SIGBUS},
        {"ignore", "send", 0},
        {"handle", "fault", 10},
        {"handle", "send", 10},
        {"inspect", "fault", 11},
    };
    for (const auto &[action, cause, status] : cases) {
        CAPTURE(action, cause);
        write_file(file, "model");
        CHECK(run_program({build_path("test/bin/bus-error"), file, action, cause}).status ==
              status);
    }
}

} // namespace backplane::test
