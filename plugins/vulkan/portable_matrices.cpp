#include "portable_matrices.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <string_view>

namespace backplane::vulkan {
namespace {

// The numbers are those of the SPIR-V specification and of the two extensions.
enum Opcode : uint16_t {
    kOpExtension = 10,
    kOpCapability = 17,
    kOpConstantTrue = 41,
    kOpConstantFalse = 42,
    kOpConstant = 43,
    kOpFMul = 133,
    kOpFDiv = 136,
    kOpMatrixTypeKhr = 4456,
    kOpMatrixLoadKhr = 4457,
    kOpMatrixStoreKhr = 4458,
    kOpMatrixMulAddKhr = 4459,
    kOpMatrixTypeNv = 5358,
    kOpMatrixLoadNv = 5359,
    kOpMatrixStoreNv = 5360,
    kOpMatrixMulAddNv = 5361,
};
constexpr uint32_t kMatrixCapabilityNv = 5357;
constexpr uint32_t kMatrixCapabilityKhr = 6022;
constexpr uint32_t kUseLeft = 0;
constexpr uint32_t kUseRight = 1;
constexpr uint32_t kUseSum = 2;
constexpr uint32_t kRowMajor = 0;
constexpr uint32_t kColumnMajor = 1;
constexpr size_t kHeaderWords = 5;
constexpr size_t kNextIdWord = 3; // of the header

constexpr uint32_t kMatrixSide = 16;

// A string in SPIR-V has four bytes in each word, and ends with a zero byte.
std::vector<uint32_t> string_operand(std::string_view text) {
    std::vector<uint32_t> words(text.size() / 4 + 1);
    for (size_t i = 0; i < text.size(); ++i) {
        words[i / 4] |= static_cast<uint32_t>(text[i]) << (i % 4 * 8);
    }
    return words;
}

class MatrixTranslator {
public:
    explicit MatrixTranslator(std::span<const uint32_t> header)
        : module_(header.begin(), header.end()) {}

    void translate(uint32_t opcode, std::vector<uint32_t> operands) {
        switch (opcode) {
        case kOpCapability:
            std::ranges::replace(operands, kMatrixCapabilityNv, kMatrixCapabilityKhr);
            break;
        case kOpExtension:
            if (operands == string_operand("SPV_NV_cooperative_matrix")) {
                operands = string_operand("SPV_KHR_cooperative_matrix");
            }
            break;
        case kOpConstant: // type, result, value
            constants_[operands[1]] = {operands[0], operands[2]};
            break;
        case kOpConstantTrue:
        case kOpConstantFalse: // type, result
            layouts_[operands[1]] = opcode == kOpConstantTrue ? kColumnMajor : kRowMajor;
            break;
        case kOpMatrixTypeNv:
            opcode = kOpMatrixTypeKhr;
            translate_type(operands);
            break;
        case kOpMatrixLoadNv: // type, result, pointer, stride, is column major
            opcode = kOpMatrixLoadKhr;
            translate_layout(operands[3], operands[4]);
            break;
        case kOpMatrixStoreNv: // pointer, matrix, stride, is column major
            opcode = kOpMatrixStoreKhr;
            translate_layout(operands[2], operands[3]);
            break;
        case kOpMatrixMulAddNv:
            opcode = kOpMatrixMulAddKhr;
            break;
        case kOpFDiv: // type, result, dividend, divisor
            opcode = matrix_types_.contains(operands[0]) ? kOpFMul : kOpFDiv;
            break;
        default:
            break;
        }
        append(opcode, operands);
    }

    std::vector<uint32_t> finish() { return std::move(module_); }

private:
    struct Constant {
        uint32_t type;
        uint32_t value;
    };

    void append(uint32_t opcode, const std::vector<uint32_t> &operands) {
        module_.push_back(static_cast<uint32_t>(operands.size() + 1) << 16 | opcode);
        module_.insert(module_.end(), operands.begin(), operands.end());
    }

    // The operands are result, element type, scope, rows and columns, and gain the use.
    void translate_type(std::vector<uint32_t> &operands) {
        const Constant rows = constants_.at(operands[3]);
        const Constant columns = constants_.at(operands[4]);
        if (matrix_types_.empty()) {
            // The two layouts have the same numbers as the first two uses.
            for (const uint32_t value : {kUseLeft, kUseRight, kUseSum, kMatrixSide}) {
                new_constants_[value] = module_[kNextIdWord]++;
                append(kOpConstant, {rows.type, new_constants_[value], value});
            }
        }
        matrix_types_.insert(operands[0]);

        uint32_t use = kUseSum;
        if (rows.value != columns.value) {
            use = rows.value > columns.value ? kUseLeft : kUseRight;
        }
        operands[3] = operands[4] = new_constants_.at(kMatrixSide);
        operands.push_back(new_constants_.at(use));
    }

    // A stride and then a Boolean become a layout and then the stride.
    void translate_layout(uint32_t &first, uint32_t &second) const {
        const uint32_t stride = first;
        first = new_constants_.at(layouts_.at(second));
        second = stride;
    }

    std::vector<uint32_t> module_;
    std::map<uint32_t, Constant> constants_;     // by id
    std::map<uint32_t, uint32_t> layouts_;       // by the id of the Boolean that means each
    std::map<uint32_t, uint32_t> new_constants_; // their ids, by value
    std::set<uint32_t> matrix_types_;
};

} // namespace

std::vector<uint32_t> with_portable_matrices(std::span<const uint32_t> module) {
    MatrixTranslator translator(module.first(kHeaderWords));
    // An instruction's first word has its length in the upper half, and its opcode in the lower.
    for (size_t at = kHeaderWords; at < module.size(); at += module[at] >> 16) {
        const std::span operands = module.subspan(at + 1, (module[at] >> 16) - 1);
        translator.translate(module[at] & 0xffff, {operands.begin(), operands.end()});
    }
    return translator.finish();
}

} // namespace backplane::vulkan
