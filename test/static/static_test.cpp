// The program and the library that have the backends linked in, far from any plugin file.
#include "../plugins/cuda/mock_machine.hpp"

using namespace backplane::test;
using nlohmann::json;
namespace fs = std::filesystem;

namespace {

struct Alone {
    Alone() {
        fs::copy_file(build_path("bin/host-static"), program);
        write_gguf(tiny_model(), model);
        options.environment = {{"VK_DRIVER_FILES", directory / "no-driver"}};
    }

    json run(const Words &arguments) const {
        return output_of(run_program(joined({program}, joined(arguments, {"--json"})), options));
    }

    TemporaryDirectory directory;
    Path program = directory / "backplane";
    Path model = directory / "model.gguf";
    Words generate = {"run", "-m", model, "-p", "once", "-n", "8", "-c", "256", "--temp", "0"};
    RunOptions options;
};

std::map<std::string, std::string> statuses_in(const json &listing) {
    std::map<std::string, std::string> statuses;
    for (const json &plugin : listing.at("plugins")) {
        statuses[plugin["name"]] = plugin["status"];
    }
    return statuses;
}

} // namespace

TEST_CASE_METHOD(Alone, "the program has every backend of the build") {
    const json with_files = output_of(run_host({"--list-devices", "--json"}, options));
    CHECK(statuses_in(run({"--list-devices"})) == statuses_in(with_files));
}

TEST_CASE_METHOD(Alone, "it chooses the CPU variant at run time") {
    SKIP_UNLESS(has_program("qemu-x86_64"), "qemu-x86_64 is not installed");
    const std::string processor = GENERATE("qemu64", "Nehalem", "SandyBridge", "Haswell");
    const std::string best = processor == "Haswell" ? "cpu-avx2" : "cpu-baseline";
    CAPTURE(processor);
    const json with_files =
        output_of(run_host_with({plugin_path("cpu-baseline")}, joined(generate, {"--json"})));

    options.launcher = {"qemu-x86_64", "-cpu", processor};
    CHECK(run({"--list-devices"})["devices"].at(0)["plugin"] == best);
    CHECK(run(joined(generate, {"--device", "none"}))["tokens"] == with_files["tokens"]);
}

TEST_CASE_METHOD(Alone, "it uses a card once there is a CUDA driver") {
    SKIP_UNLESS(fs::exists(mock_driver), "the CUDA plugin was not built");
    const MockMachine machine;
    options.environment.insert(machine.environment.begin(), machine.environment.end());
    CHECK(run(generate)["devices"].at(0) == "cuda0");
}

TEST_CASE_METHOD(Alone, "the C example links to the archive, beside Vulkan's own names") {
    options.environment["DESTDIR"] = directory.path();
    write_file(directory / "own.c", "void vkCreateInstance(void) {}\n");
    const char *script = R"sh(set -e; cd "$DESTDIR"
        for part in static development; do "$0" --install "$1" --component $part >&2; done
        export PKG_CONFIG_PATH="$DESTDIR$2/pkgconfig"
        cc "$DESTDIR$3/backplane/examples/generate.c" own.c -o generate \
            $(pkg-config --cflags --libs backplane-static)
        ./generate model.gguf once)sh";
    const RunResult linked = run_program({"sh", "-c", script, BACKPLANE_CMAKE_PROGRAM,
                                          build_path(""), BACKPLANE_LIBDIR, BACKPLANE_DATADIR},
                                         options);
    INFO(linked.err);
    REQUIRE(linked.status == 0);
    CHECK_THAT(linked.err, has_text("(cpu-baseline)"));
    CHECK(linked.out == run_program({build_path("examples/generate"), model, "once"}, options).out);
}
