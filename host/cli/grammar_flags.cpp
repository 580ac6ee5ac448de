#include "grammar_flags.hpp"

#include <fmt/core.h>

#include "prompt_options.hpp"
#include "words.hpp"

namespace backplane {

GrammarFlags::GrammarFlags(CommandLine &line) {
    using Kind = GrammarSource::Kind;
    line.add({"-j,--json-schema", "SCHEMA", "Answer in JSON that fits this schema; {} allows any",
              [this](const std::string &text) {
                  if (lower_case(text).ends_with(".json")) {
                      throw UsageError("it takes the schema itself; use --json-schema-file FILE");
                  }
                  set(Kind::json_schema, text, "--json-schema");
              }});
    line.add({"-jf,--json-schema-file", "FILE", "A file that holds the schema",
              [this](const std::string &path) {
                  set(Kind::json_schema, read_message_file(path), path);
              }});
    line.add({"--grammar", "GBNF", "Answer as this grammar says",
              [this](const std::string &text) { set(Kind::gbnf, text, "--grammar"); }});
    line.add({"--grammar-file", "FILE",
              "A file that holds a grammar: GBNF, or Lark if named *.lark",
              [this](const std::string &path) {
                  const bool is_lark = lower_case(path).ends_with(".lark");
                  set(is_lark ? Kind::lark : Kind::gbnf, read_message_file(path), path);
              }});
    line.add({"--regex", "REGEX", "Answer with a text that this expression matches as a whole",
              [this](const std::string &text) { set(Kind::regex, text, "--regex"); }});
}

void GrammarFlags::set(GrammarSource::Kind kind, std::string text, std::string origin) {
    if (source_ && origin != origin_) {
        throw UsageError(
            fmt::format("{} already says what the answer must be; use only one of them", origin_));
    }
    source_ = {kind, std::move(text)};
    origin_ = std::move(origin);
}

void GrammarFlags::apply(const OpenedModel &model, Request &request) const {
    if (!source_) {
        return;
    }
    if (request.ignores_end_tokens) {
        throw UsageError(fmt::format(
            "--ignore-eos leaves no way to end the answer that {} describes; use only one of them",
            origin_));
    }
    try {
        GrammarCompiler(model.tokenizer(), model.end_tokens(), model.tokenizer().size())
            .check(*source_);
    } catch (const std::invalid_argument &error) {
        throw UsageError(fmt::format("{}: {}", origin_, error.what()));
    }
    request.grammar = source_;
}

} // namespace backplane
