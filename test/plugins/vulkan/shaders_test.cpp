// The shaders for matrix units, as a driver gets them. The numbers are those of the specification
// of SPV_KHR_cooperative_matrix.
#include <map>
#include <set>

#include "pipelines.hpp"
#include "portable_matrices.hpp"
#include "testing.hpp"

using namespace backplane::vulkan;

namespace {

using Operands = std::vector<uint32_t>;

struct Module {
    explicit Module(const std::string &name) {
        REQUIRE(!shader_code(name).empty());
        const std::vector<uint32_t> words = with_portable_matrices(shader_code(name));
        for (auto at = words.begin() + 5; at < words.end(); at += *at >> 16) {
            instructions[*at & 0xffff].emplace_back(at + 1, at + (*at >> 16));
        }
        for (const Operands &constant : instructions[43]) {
            values[constant[1]] = constant[2];
        }
        for (const Operands &type : instructions[4456]) {
            uses[type[0]] = values.at(type.at(5));
        }
    }

    std::map<uint32_t, std::vector<Operands>> instructions; // by opcode
    std::map<uint32_t, uint32_t> values;                    // of the constants, by id
    std::map<uint32_t, uint32_t> uses;                      // of the matrix types, by id
};

using Pairs = std::set<std::pair<uint32_t, uint32_t>>;

// Each load's use (A, B, accumulator) and layout (by rows, by columns).
Pairs loads_of(Module &module) {
    Pairs loads;
    for (const Operands &load : module.instructions[4457]) {
        loads.emplace(module.uses.at(load[0]), module.values.at(load[3]));
    }
    return loads;
}

// Each store's layout and stride.
Pairs stores_of(Module &module) {
    Pairs stores;
    for (const Operands &store : module.instructions[4458]) {
        stores.emplace(module.values.at(store[2]), module.values.at(store[3]));
    }
    return stores;
}

void check_matrices_are_portable(Module &module) {
    CHECK_THAT(module.instructions[17], Catch::Matchers::VectorContains(Operands{6022}));
    CHECK_THAT(module.instructions[17], !Catch::Matchers::VectorContains(Operands{5357}));
    CHECK(module.instructions.lower_bound(5358) == module.instructions.upper_bound(5362));
    CHECK(module.uses.size() == 3);
    for (const Operands &type : module.instructions[4456]) {
        CHECK(module.values.at(type[3]) == 16);
        CHECK(module.values.at(type[4]) == 16);
    }
    CHECK(!module.instructions[4459].empty());
}

} // namespace

TEST_CASE("every matmul has a shader with portable cooperative matrices") {
    const auto [shader, sum_pitch] =
        GENERATE(table<std::string, uint32_t>({{"tiles", 33}, {"narrow_tiles", 9}}));
    std::vector<std::string> names = {shader};
    for (int type = 0; type < 256; ++type) {
        if (!shader_code("columns_" + std::to_string(type)).empty()) {
            names.push_back(shader + "_" + std::to_string(type));
        }
    }
    REQUIRE(names.size() > 1);
    for (const std::string &name : names) {
        CAPTURE(name);
        Module module(name);
        check_matrices_are_portable(module);
        CHECK(loads_of(module) == Pairs{{0, 0}, {1, 1}});
        CHECK(stores_of(module) == Pairs{{1, sum_pitch}});
    }
}

TEST_CASE("attention has a shader with portable cooperative matrices") {
    Module module("attend_tiles");
    check_matrices_are_portable(module);
    CHECK(loads_of(module) == Pairs{{0, 0}, {1, 0}, {1, 1}, {2, 0}});
    CHECK(stores_of(module) == Pairs{{0, 9}});

    // It rescales its sums with OpFMul. Numbers are still divided with OpFDiv.
    const auto gives_matrix = [&](const Operands &operands) {
        return module.uses.contains(operands[0]);
    };
    CHECK(std::ranges::any_of(module.instructions[133], gives_matrix));
    CHECK(std::ranges::none_of(module.instructions[136], gives_matrix));
    CHECK(!module.instructions[136].empty());
}

TEST_CASE("a shader without matrices reaches the driver as it was compiled") {
    const std::span code = shader_code("attend");
    CHECK(std::ranges::equal(with_portable_matrices(code), code));
}
