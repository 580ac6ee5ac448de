#include "word_splitter.hpp"

#include <stdexcept>
#include <string>

#include "byte_spelling.hpp"
#include "unicode_forms.hpp"
#include "utf8.hpp"

namespace backplane {

using Kind = TextStep::Kind;

// One stretch on its way through the steps.
class WordSplitter::Run {
public:
    Run(const WordSplitter &splitter, size_t text_bytes, const Visitor &visit)
        : splitter_(splitter), visit_(visit), bytes_left_(4096 + 64 * uint64_t{text_bytes}) {}

    void pass(Stretch piece, size_t stage) {
        if (piece.text.empty()) {
            return;
        }
        if (stage == splitter_.steps_.size()) {
            visit_(piece.text);
        } else if (splitter_.steps_[stage].cuts()) {
            cut(piece, stage);
        } else {
            const std::string text = rewritten(piece, stage);
            check_growth(text.size());
            bytes_left_ -= text.size();
            pass({text, piece.is_first}, stage + 1);
        }
    }

private:
    // Replacements that feed one another could fill the memory.
    void check_growth(size_t bytes) const {
        if (bytes > bytes_left_) {
            throw std::runtime_error("the model's tokenizer makes text grow beyond the limit of 64 "
                                     "times its size, so it is damaged; download it again");
        }
    }

    std::string rewritten(Stretch piece, size_t stage) const {
        const TextStep &step = splitter_.steps_[stage];
        switch (step.kind) {
        case Kind::nfc:
        case Kind::nfkc:
            return normalized(piece.text, {.composed = true, .compatible = step.kind != Kind::nfc});
        case Kind::nfd:
        case Kind::nfkd:
            return normalized(piece.text,
                              {.composed = false, .compatible = step.kind != Kind::nfd});
        case Kind::lowercase:
            return lower_cased(piece.text);
        case Kind::map_characters:
            return splitter_.character_map_.apply(piece.text, bytes_left_);
        case Kind::spell_bytes:
            return spell_bytes(piece.text);
        case Kind::replace:
            return replaced(piece.text, *splitter_.patterns_[stage], step.text);
        default:
            const bool is_due =
                step.kind == Kind::prepend || (!piece.text.starts_with(step.text) &&
                                               (step.kind == Kind::prefix || piece.is_first));
            return std::string(is_due ? step.text : "").append(piece.text);
        }
    }

    std::string replaced(std::string_view text, const Pattern &pattern,
                         std::string_view replacement) const {
        std::string result;
        const auto replace_in = [&](std::string_view run) {
            size_t done = 0;
            pattern.for_each_match(run, [&](size_t start, size_t end) {
                result.append(run.substr(done, start - done)).append(replacement);
                check_growth(result.size());
                done = end;
            });
            result += run.substr(done);
        };
        for_each_run(text, replace_in, [&](std::string_view byte) { result += byte; });
        return result;
    }

    void cut(Stretch piece, size_t stage) {
        const Kind kind = splitter_.steps_[stage].kind;
        const auto hand_on = [&](std::string_view part) {
            pass({part, piece.is_first && part.data() == piece.text.data()}, stage + 1);
        };
        const auto cut_run = [&](std::string_view run) {
            size_t done = 0;
            const auto end_piece = [&](size_t end, bool is_kept) {
                if (is_kept) {
                    hand_on(run.substr(done, end - done));
                }
                done = end;
            };
            splitter_.patterns_[stage]->for_each_match(run, [&](size_t start, size_t end) {
                if (kind != Kind::cut_after) {
                    end_piece(start, kind != Kind::keep);
                }
                if (kind != Kind::cut_before) {
                    end_piece(end, kind != Kind::remove);
                }
            });
            end_piece(run.size(), kind != Kind::keep);
        };
        for_each_run(piece.text, cut_run, hand_on);
    }

    const WordSplitter &splitter_;
    const Visitor &visit_;
    uint64_t bytes_left_; // that the steps may still write
};

WordSplitter::WordSplitter(std::vector<TextStep> steps, CharacterMap character_map)
    : steps_(std::move(steps)), character_map_(std::move(character_map)) {
    for (const TextStep &step : steps_) {
        patterns_.push_back(step.has_pattern() ? std::optional(Pattern(step.pattern))
                                               : std::nullopt);
    }
}

void WordSplitter::split(Stretch stretch, const Visitor &visit) const {
    Run(*this, stretch.text.size(), visit).pass(stretch, 0);
}

} // namespace backplane
