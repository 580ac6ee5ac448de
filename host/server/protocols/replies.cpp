#include "replies.hpp"

#include <random>

#include "json.hpp"

namespace backplane::server {

std::string new_id(std::string_view prefix) {
    thread_local std::random_device random;
    return fmt::format("{}{:08x}{:08x}{:08x}", prefix, random(), random(), random());
}

void write_timings(JsonWriter &json, const Usage &usage) {
    const auto write_phase = [&](const std::string &name, size_t tokens, double seconds) {
        const auto count = static_cast<double>(tokens);
        json.member(name + "_n", tokens)
            .member(name + "_ms", 1000 * seconds)
            .member(name + "_per_token_ms", tokens > 0 ? 1000 * seconds / count : 0)
            .member(name + "_per_second", seconds > 0 ? count / seconds : 0);
    };
    json.object("timings").member("cache_n", usage.cached_tokens);
    write_phase("prompt", usage.prompt_tokens - usage.cached_tokens, usage.prompt_seconds);
    write_phase("predicted", usage.generated_tokens, usage.generation_seconds);
    if (usage.drafted_tokens > 0) {
        json.member("draft_n", usage.drafted_tokens)
            .member("draft_n_accepted", usage.accepted_tokens);
    }
    json.end();
}

void BlockWriter::write(size_t /*answer*/, Event event, std::string &out) {
    if (const Token *token = std::get_if<Token>(&event)) {
        add(token->text, out);
    } else if (Finished *finished = std::get_if<Finished>(&event)) {
        finished_ = std::move(*finished);
        add(finished_.text, out);
        if (!blocks_.empty()) {
            blocks_.back().is_cut_short = is_cut_short(finished_.reason);
            if (streams_) {
                end_block(out);
            }
        }
    }
}

RawJson BlockWriter::whole_arguments(const Block &call) {
    return {Json::accept(call.text) ? std::string_view(call.text) : "{}"};
}

void BlockWriter::add(const ReplyText &text, std::string &out) {
    const auto add_text = [&](Block::Kind kind, const std::string &piece) {
        if (!piece.empty() && (blocks_.empty() || blocks_.back().kind != kind)) {
            begin({kind}, out);
        }
        extend(piece, out);
    };
    add_text(Block::Kind::reasoning, text.reasoning);
    add_text(Block::Kind::text, text.answer);
    for (const ToolCallDelta &call : text.calls) {
        if (!call.name.empty()) {
            begin({.kind = call.is_custom ? Block::Kind::custom_call : Block::Kind::call,
                   .tool = call.name,
                   .call_id = new_id(call_id_prefix_)},
                  out);
        }
        extend(call.arguments, out);
    }
}

void BlockWriter::begin(Block block, std::string &out) {
    if (streams_ && !blocks_.empty()) {
        end_block(out);
    }
    blocks_.push_back(std::move(block));
    if (streams_) {
        begin_block(out);
    }
}

void BlockWriter::extend(std::string_view piece, std::string &out) {
    if (piece.empty()) {
        return;
    }
    blocks_.back().text += piece;
    if (streams_) {
        extend_block(piece, out);
    }
}

} // namespace backplane::server
