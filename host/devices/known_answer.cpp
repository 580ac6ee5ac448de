#include "known_answer.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <stdexcept>

#include <fmt/core.h>

#include "backplane/decode.h"
#include "backplane/helpers.h"

namespace backplane {
namespace {

constexpr uint32_t columns = 256;
constexpr uint32_t rows = 32;

// In all of these, the exponent of every float lies in a byte of odd offset.
constexpr bp_type float_types[] = {BP_TYPE_F16, BP_TYPE_F32, BP_TYPE_BF16};
constexpr bp_type quantized_types[] = {BP_TYPE_Q8_0, BP_TYPE_Q4_0, BP_TYPE_Q4_K, BP_TYPE_Q6_K,
                                       BP_TYPE_Q5_K, BP_TYPE_Q4_1, BP_TYPE_Q5_0, BP_TYPE_Q5_1};

bool is_quantized(bp_type type) {
    return bp_traits(type).block_length > 1;
}

Graph matmul_graph(bp_type type, uint32_t max_step_tokens) {
    constexpr uint32_t tokens = 40; // enough for the kernels of prompts
    GraphBuilder builder(
        {.max_tokens = max_step_tokens == 0 ? tokens : std::min(tokens, max_step_tokens)});
    const WeightId matrix = builder.weight("the known answer's matrix", {type, columns, rows, 1});
    builder.output(builder.matmul(builder.input(columns), matrix));
    return builder.finish();
}

// The bytes are random, except for the exponents, which keep the weights near 1.
std::vector<std::byte> random_blocks(const bp_weight_info &info, std::minstd_rand &random) {
    const uint32_t exponent = is_quantized(info.type) ? 0x20 : 0x3c;
    std::vector<std::byte> bytes(bp_weight_bytes(&info));
    for (size_t i = 0; i < bytes.size(); ++i) {
        const uint32_t bits = random() >> 8;
        bytes[i] = static_cast<std::byte>(i % 2 == 0 ? bits : exponent | (bits & 0x83));
    }
    return bytes;
}

} // namespace

KnownMatmul::KnownMatmul(bp_type type, uint32_t max_step_tokens)
    : graph_(matmul_graph(type, max_step_tokens)), inputs_(size_t{max_tokens()} * columns) {
    std::minstd_rand random;
    blocks_ = random_blocks(graph_.weights[0], random);

    // Rounding to 8 bits in blocks, or to 16 bits, leaves these as they are.
    for (size_t i = 0; i < inputs_.size(); ++i) {
        inputs_[i] = (i % 32 == 0 ? 127 : static_cast<float>(random() % 255) - 127) / 128;
    }
}

std::vector<KnownMatmul> KnownMatmul::supported_by(const Device &device) {
    std::vector<KnownMatmul> matmuls;
    for (const std::span<const bp_type> types :
         std::initializer_list<std::span<const bp_type>>{float_types, quantized_types}) {
        const auto type = std::ranges::find_if(types, [&](bp_type candidate) {
            const Graph graph = matmul_graph(candidate, device.info.max_step_tokens);
            return device.supports(graph.view(), graph.nodes[0]);
        });
        if (type != types.end()) {
            matmuls.emplace_back(*type, device.info.max_step_tokens);
        }
    }
    return matmuls;
}

WeightSource KnownMatmul::source() const {
    const auto read = [this](uint64_t offset, std::span<std::byte> destination) {
        std::copy_n(blocks_.data() + offset, destination.size(), destination.data());
    };
    return {graph_.weight_names[0], read, blocks_.data()};
}

Program KnownMatmul::compile(const Session &session, const Weight &weight) const {
    bp_weight *const weights[] = {weight.handle()};
    return {session, graph_.view(), weights, {}};
}

KnownMatmul::Question::Question(const KnownMatmul &matmul, uint32_t token_count)
    : zeros(token_count), positions(token_count), answer(size_t{token_count} * rows, NAN),
      input(matmul.inputs_.data()), output(answer.data()),
      step{.struct_size = sizeof(bp_step),
           .token_count = token_count,
           .sequence_count = 1,
           .page_stride = 1,
           .tokens = reinterpret_cast<const int32_t *>(zeros.data()),
           .positions = positions.data(),
           .sequences = zeros.data(),
           .selected = zeros.data(),
           .page_tables = zeros.data(),
           .inputs = &input,
           .output_rows = &step.token_count,
           .outputs = &output} {
    std::iota(positions.begin(), positions.end(), 0);
}

void KnownMatmul::judge(const Question &question) const {
    const double tolerance =
        is_quantized(type()) ? BP_TOLERANCE_QUANTIZED_MATMUL : BP_TOLERANCE_FLOAT_MATMUL;
    std::vector<float> matrix(size_t{rows} * columns);
    bp_decode(type(), blocks_.data(), matrix.size(), matrix.data());

    for (size_t token = 0; token < question.step.token_count; ++token) {
        const float *x = &inputs_[token * columns];
        double errors = 0;
        double squares = 0;
        for (size_t row = 0; row < rows; ++row) {
            const double exact = std::inner_product(x, x + columns, &matrix[row * columns], 0.0);
            errors += std::pow(question.answer[token * rows + row] - exact, 2);
            squares += exact * exact;
        }
        if (const double error = std::sqrt(errors / squares); !(error <= tolerance)) {
            throw std::runtime_error(fmt::format(
                "its product of a matrix of {} with {} token{} is wrong: the error is {:.2g}, and "
                "the tolerance {:g}",
                bp_traits(type()).name, question.step.token_count,
                question.step.token_count == 1 ? "" : "s", error, tolerance));
        }
    }
}

void KnownMatmul::ask(Program &program, uint32_t token_count) const {
    const Question question(*this, token_count);
    program.submit(question.step);
    program.wait();
    judge(question);
}

std::optional<std::string> known_answer_failure(const Device &device) {
    try {
        const std::vector<KnownMatmul> matmuls = KnownMatmul::supported_by(device);
        const Session session(device, 1);
        for (const KnownMatmul &matmul : matmuls) {
            const Weight weight = matmul.load(session);
            Program program = matmul.compile(session, weight);
            matmul.ask(program, 1);
            matmul.ask(program, matmul.max_tokens());
        }
        return std::nullopt;
    } catch (const DeviceError &error) {
        return error.status() == BP_UNSUPPORTED ? std::nullopt
                                                : std::optional<std::string>(error.what());
    } catch (const std::runtime_error &error) {
        return error.what();
    }
}

} // namespace backplane
