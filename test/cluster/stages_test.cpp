// How a model and a machine are divided. job_test.py runs the result.
#include <algorithm>

#include "fingerprint.hpp"
#include "layer_split.hpp"
#include "machine_share.hpp"
#include "model_slice.hpp"
#include "seeded_model.hpp"
#include "testing.hpp"
#include "tiny_model.hpp"

namespace backplane::test {
namespace {

using namespace cluster;
using Bounds = std::vector<uint32_t>;
using Shares = std::vector<double>;

Device card(const char *id, uint8_t uuid) {
    return {.id = id, .info = {.kind = BP_KIND_GPU, .uuid = {uuid}, .memory_free = 600}};
}

// Each as "id free".
std::vector<std::string> kept(const std::vector<Device> &devices, size_t ranks, size_t own) {
    std::vector<std::string> names;
    for (const Device &device : own_devices(devices, Claims(ranks, hardware_names(devices)), own)) {
        names.push_back(device.id + " " + std::to_string(device.info.memory_free));
    }
    return names;
}

TEST_CASE("layers are dealt by the shares, and every rank gets a piece") {
    const Model model = seeded_case("gemma3"); // 7 layers, and the head
    const ModelGraph graph = build_model_graph(model, 1);
    CHECK(split_layers(graph, Shares{1}) == Bounds{0, 8});
    CHECK(split_layers(graph, Shares{5, 2}) == Bounds{0, 5, 8});
    CHECK(split_layers(graph, Shares{1, 4, 2}) == Bounds{0, 1, 5, 8});
    CHECK(split_layers(graph, Shares{1000, 1, 1}) == Bounds{0, 6, 7, 8});
    CHECK(split_layers(graph, Shares{1, 1, 1000}) == Bounds{0, 1, 2, 8});
    CHECK_THROWS_WITH(split_layers(graph, Shares(9, 1)), has_text("8 pieces, and there are 9"));
}

TEST_CASE("layers that share a cache stay on one rank") {
    const Model model = seeded_case("gemma4"); // layers 4 and 5 read the caches of 2 and 3
    const ModelGraph graph = build_model_graph(model, 1);
    CHECK(split_layers(graph, Shares{1, 1}) == Bounds{0, 2, 7});
    CHECK(split_layers(graph, Shares{5, 1}) == Bounds{0, 6, 7});
}

TEST_CASE("the embeddings and the head count against the memory of their ranks") {
    const Model model = tiny_model();
    const double table = static_cast<double>(model.find_tensor("token_embd.weight")->byte_count());
    const std::vector<uint64_t> free_bytes = {1 << 20, 1 << 20, 2 << 20};
    CHECK(shares_by_memory(build_model_graph(model, 1), free_bytes) ==
          Shares{(1 << 20) - table, 1 << 20, (2 << 20) - table});
}

TEST_CASE("only the residual stream crosses between the layers of a Llama") {
    const Model model = tiny_model();
    const ModelGraph graph = build_model_graph(model, 1);
    const ModelSlice first = slice_model(graph, 0, 2);
    const ModelSlice last = slice_model(graph, 2, 5);
    CHECK(first.arriving.empty());
    REQUIRE(first.leaving.size() == 1);
    CHECK(graph.graph.values[first.leaving[0]].width ==
          model.metadata.get<uint32_t>("llama.embedding_length"));
    CHECK(last.arriving == first.leaving);
    CHECK(last.leaving == Bounds{graph.graph.output("logits"), graph.graph.output("top_k"),
                                 graph.graph.output("sample")});
    CHECK(first.model.graph.nodes.size() + last.model.graph.nodes.size() ==
          graph.graph.nodes.size());
}

TEST_CASE("a fingerprint tells other weights and other parameters") {
    const auto print = [](uint64_t seed) {
        const TemporaryDirectory folder;
        write_seeded_folder(case_config("qwen3"), folder.path(), seed);
        return fingerprint(load_model(folder.path()));
    };
    CHECK(print(1) == print(1));
    CHECK(print(1) != print(2));
    CHECK(fingerprint(tiny_model(256)) != fingerprint(tiny_model(512)));
}

TEST_CASE("ranks that could use the same cores share them out") {
    CHECK(share_out(Claims(2, {"a", "b", "c", "d", "e"})) == Claims{{"a", "b"}, {"c", "d", "e"}});
    CHECK(share_out(Claims(4, {"a", "b"})) == Claims{{"a"}, {"a"}, {"b"}, {"b"}});
    CHECK(share_out({{"a", "b"}, {"c"}, {"a", "b"}, {}}) == Claims{{"a"}, {"c"}, {"b"}, {}});
}

TEST_CASE("ranks on one machine share out its GPUs, and the memory of what they use together") {
    using Names = std::vector<std::string>;
    const Device cpu{.id = "cpu0", .info = {.kind = BP_KIND_CPU, .memory_free = 1200}};
    const std::vector devices = {card("cuda0", 1), card("cuda1", 2), cpu};
    CHECK(kept(devices, 1, 0) == Names{"cuda0 600", "cuda1 600", "cpu0 1200"});
    CHECK(kept(devices, 2, 0) == Names{"cuda0 600", "cpu0 600"});
    CHECK(kept(devices, 2, 1) == Names{"cuda1 600", "cpu0 600"});
    CHECK(kept(devices, 3, 1) == Names{"cuda0 300", "cpu0 400"});
    CHECK(kept(devices, 3, 2) == Names{"cuda1 600", "cpu0 400"});
}

TEST_CASE("without the helper, --cluster says what to install") {
    const TemporaryDirectory prefix;
    std::filesystem::create_directory(prefix / "bin");
    std::filesystem::copy_file(build_path("bin/host"), prefix / "bin/host");
    const RunResult result =
        run_program({(prefix / "bin/host").string(), "--list-devices", "--cluster"});
    CHECK(result.status == 1);
    CHECK_THAT(result.err, has_text("needs the package backplane-cluster"));
}

} // namespace
} // namespace backplane::test
