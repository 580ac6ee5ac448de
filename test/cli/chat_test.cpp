#include "tiny_chat.hpp"

namespace backplane::test {
namespace {

std::string text_of(const Json &turn) {
    return turn.at("text");
}

TEST_CASE_METHOD(TinyChat, "one question gets the answer that run gives to its prompt") {
    const Words options = {"-n", "12", "-sys", "bb", "-p", "abc"};
    const Json chat = output_of(run_host(command(joined(options, {"--json", "--logprobs", "2"}))));
    Words run_command = command({"-n", "12", "-p", "s bb u abc a ", "--json", "--logprobs", "2"});
    run_command[0] = "run";
    const Json run = output_of(run_host(run_command));
    for (const char *field : {"prompt_tokens", "tokens", "text", "stop", "devices", "logprobs"}) {
        CHECK(chat.at(field) == run.at(field));
    }
    CHECK(run_host(command(options)).out == text_of(run) + "\n");
}

TEST_CASE_METHOD(TinyChat, "earlier turns are not computed again") {
    const std::vector<Json> all = turns("abc\nbca\ncab\n", {"-n", "40", "-c", "512"});
    REQUIRE(all.size() == 3);
    CHECK(prompt_of(all[2]) ==
          "u abc a " + text_of(all[0]) + " u bca a " + text_of(all[1]) + " u cab a ");
    // The model did not write the tokens that its text is cut into.
    CHECK(Json(tokenizer.encode(text_of(all[0]))) != all[0].at("tokens"));
    for (size_t turn = 1; turn < all.size(); ++turn) {
        // The last token of an answer was never fed back.
        CHECK(all[turn].at("cached_tokens") == all[turn - 1].at("prompt_tokens").size() + 39);
    }
}

TEST_CASE_METHOD(TinyChat, "a template that rewrites an earlier answer is followed") {
    const std::string source =
        template_file("{% for m in messages %}{{ m.role[0] }} {{ m.content[:5] }} {% endfor %}a ");
    const std::vector<Json> all = turns("abc\nb\n", {"-n", "9", "--chat-template-file", source});
    CHECK(prompt_of(all.at(1)) == "u abc a " + text_of(all[0]).substr(0, 5) + " u b a ");
}

TEST_CASE_METHOD(TinyChat, "the oldest turns drop out of a full context, even within an answer") {
    const std::vector<Json> all =
        turns("a\nb\nc\ns\nu\naa\nbb\ncc\nss\nuu\n", {"-n", "20", "-c", "128", "-sys", "cc"});
    REQUIRE(all.size() == 10);
    size_t kept = 0;
    for (const Json &turn : all) {
        CHECK(turn.at("tokens").size() == 20);
        CHECK(prompt_of(turn).starts_with("s cc u "));
        kept += 1 - turn.at("dropped_turns").get<size_t>();
    }
    CHECK(kept <= 4);
    CHECK(prompt_of(all[9]).ends_with(" u ss a " + text_of(all[8]) + " u uu a "));

    // 3 turns of 40 and more leave the third answer no room.
    const std::vector<Json> tight = turns("a\nb\nc\n", {"-n", "40", "-c", "128"});
    CHECK(tight.at(2).at("cached_tokens") > 80);
    CHECK(tight[2].at("dropped_turns") == 2);
    CHECK(tight[2].at("tokens").size() == 40);

    CHECK(turns("a\nb\n", {"-c", "64"}).at(1).at("stop") == "context");
    const RunResult overlong = pipe(std::string(200, 'a'), {"-c", "64"});
    CHECK(overlong.status == 1);
    CHECK_THAT(overlong.err, has_text("the context holds 64"));
}

TEST_CASE_METHOD(TinyChat, "input may have been saved on Windows") {
    write_file(directory / "system.txt", "\uFEFFcc\r\n");
    write_file(directory / "question.txt", "\uFEFFab\r\n");
    const Words options = {"-n", "0", "-sysf", directory / "system.txt"};
    CHECK(prompt_of(turns("", joined(options, {"-f", directory / "question.txt"})).at(0)) ==
          "s cc u ab a ");

    const std::string source = template_file("{{ messages[-1].content.split('\\n') | join('s') }}");
    const std::vector<Json> all =
        turns("\uFEFFab\r\n\r\n \r\nb\\\r\nc\r\nu", {"-n", "1", "--chat-template-file", source});
    REQUIRE(all.size() == 3);
    CHECK(prompt_of(all[0]) + "," + prompt_of(all[1]) + "," + prompt_of(all[2]) == "ab,bsc,u");
    CHECK(pipe("", {}).status == 0);
}

TEST_CASE_METHOD(TinyChat, "input that is not UTF-8 is refused with that cause") {
    using namespace std::string_literals;
    const std::string bytes = GENERATE("\xff\xfeH\0i\0"s, "H\0i\0"s, "\0H\0i"s, "caf\xe9"s,
                                       "\x34\x04\x30\x04"s); // the last is "да" in UTF-16
    CAPTURE(bytes);
    const std::string file = template_file(bytes);
    const auto check_refused = [&](const RunResult &result, const std::string &source) {
        CHECK(result.status == 1);
        CHECK(result.out == "");
        CHECK_THAT(result.err, has_text(source + " is not UTF-8"));
    };
    for (const char *flag : {"-f", "-sysf"}) {
        check_refused(pipe("a", {flag, file}), file);
    }
    check_refused(pipe("a", {"--chat-template-file", file}), "template");
    check_refused(pipe(bytes, {}), "standard input");
    if (!is_windows && bytes == "caf\xe9") {
        check_refused(pipe("", {"-p", bytes}), "-p");
        check_refused(pipe("a", {"-sys", bytes}), "-sys");
    }
}

TEST_CASE_METHOD(TinyChat, "an empty template file is refused") {
    const std::string file = template_file(GENERATE(as<std::string>(), "", "\uFEFF \r\n"));
    const RunResult result = pipe("a", {"--chat-template-file", file});
    CHECK(result.status == 1);
    CHECK_THAT(result.err, has_text("template is empty"));
}

TEST_CASE_METHOD(TinyChat, "a stop string ends an answer, also one that outgrew the context") {
    const std::string input = "a\nb\nc\n";
    const Words options = {"-n", "40", "-c", "128"};
    const std::string whole = text_of(turns("a\n", options).at(0));
    const std::string stop = whole.substr(9, 4);
    const Json stopped = turns("a\n", joined(options, {"--stop", "never", "-r", stop})).at(0);
    CHECK(text_of(stopped) == whole.substr(0, whole.find(stop)));
    CHECK(stopped.at("stop") == "string");

    // These hold back every letter, so some text is waiting when the third answer is resumed.
    Words unfinished = options;
    for (const char *start : {"a!", "b!", "c!", "s!", "u!", " !"}) {
        unfinished = joined(unfinished, {"--stop", start});
    }
    CHECK(text_of(turns(input, unfinished).at(2)) == text_of(turns(input, options).at(2)));
}

TEST_CASE_METHOD(TinyChat, "reasoning stays out of the answer") {
    const Words options = {
        "-n",
        "8",
        "--chat-template-file",
        template_file("{{ reasoning_effort }}{{ '<think>' if enable_thinking }}"),
        "--reasoning-effort",
        "abc"};
    const Json thinking = turns("a", joined(options, {"--reasoning", "on"})).at(0);
    const std::string reasoning = thinking.at("reasoning_content");
    CHECK(text_of(thinking) == "");
    CHECK(reasoning.size() >= 8);
    const RunResult shown = pipe("a", joined(options, {"--reasoning", "on"}));
    CHECK(shown.out == "\n");
    CHECK_THAT(shown.err, has_text(reasoning));

    const Json plain = turns("a", joined(options, {"--reasoning", "off"})).at(0);
    CHECK(prompt_of(plain) == "abc");
    CHECK(plain.at("reasoning_content") == "");
}

TEST_CASE_METHOD(TinyChat, "H41: a model without a usable template does not chat") {
    const RunResult broken = pipe("a", {"--chat-template-file", template_file("\n{% call a %}")});
    CHECK(broken.status == 1);
    CHECK_THAT(broken.err, has_text("line 2: the tag 'call'"));

    write_gguf(tiny_model(), directory / "chat.gguf");
    const RunResult missing = pipe("a", {});
    CHECK(missing.status == 1);
    CHECK_THAT(missing.err, has_text("has no chat template"));
}

} // namespace
} // namespace backplane::test
