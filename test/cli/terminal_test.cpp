#include "pseudo_terminal.hpp"
#include "tiny_chat.hpp"

namespace backplane::test {
namespace {

struct TerminalChat : TinyChat {
    Words on_terminal(const Words &more) const {
        return joined({"env", "-i", "TERM=xterm", "HOME=" + directory.path().string(),
                       build_path("bin/host")},
                      command(more));
    }
};

TEST_CASE_METHOD(TerminalChat, "a terminal has editing and history") {
    // Its errors show what it was given, and an error does not end the chat.
    const std::string source = template_file(
        "{% if messages[-1].content != 'a' %}"
        "{{ raise_exception('got ' ~ messages | length ~ messages[-1].content) }}{% endif %}a");
    PseudoTerminal terminal(on_terminal({"-n", "2", "-c", "64", "--chat-template-file", source}));
    const auto enter = [&](const std::string &keys) {
        terminal.read_until("> ");
        terminal.type(keys + "\r");
    };
    const auto received = [&](const std::string &keys) {
        enter(keys);
        terminal.read_until("got ");
        return terminal.read_until("\r\n");
    };
    CHECK(received("é中x\x7f\x1b[Db") == "1éb中"); // backspace and left
    CHECK(received("\x1b[A!") == "1éb中!");        // up
    enter("a");
    CHECK(received("b") == "3b");
    enter("/clear");

    terminal.read_until("> ");
    terminal.type("abandoned");
    terminal.pause();
    terminal.type("\x03");
    CHECK(received("c") == "1c");

    terminal.read_until("> ");
    terminal.type("\x04");
    CHECK(terminal.exit_status() == 0);
}

TEST_CASE_METHOD(TerminalChat, "a paste is one message, and commands work on the conversation") {
    const std::string source = template_file(
        "{% if messages[-1].content != 'a' %}{{ raise_exception('got ' ~ messages | length ~ "
        "messages[-1].content.replace('\\n', '|')) }}{% endif %}a");
    PseudoTerminal terminal(on_terminal({"-n", "2", "-c", "64", "--chat-template-file", source}));
    const auto after = [&](const std::string &keys, const std::string &start) {
        terminal.read_until("> ");
        terminal.type(keys + "\r");
        terminal.read_until(start);
        return terminal.read_until("\r\n");
    };
    CHECK(after("x\x1b[200~one\r\n\r\n/bye\\\ré\x1b[201~y", "got ") == "1xone||/bye\\|éy");
    CHECK(after("one\rtwo", "got ") == "1one|two"); // from a terminal that marks no paste
    CHECK_THAT(after("/regen", "error: "), has_text("no answer yet"));
    CHECK_THAT(after("a", "[cut "), has_text("2 tokens"));
    CHECK_THAT(after("/regen", "[cut "), has_text("2 tokens"));
    write_file(directory.path() / "notes", "some\nnotes\n");
    after("/read " + (directory.path() / "notes").string(), "bytes of");
    CHECK(after("/usr is full", "got ") == "3some|notes||/usr is full");
    CHECK_THAT(after("/read missing", "error: "), has_text("missing"));
    CHECK_THAT(after("/halp", "error: "), has_text("no command /halp"));
    CHECK_THAT(after("/help", "/regen"), has_text("again"));
    terminal.read_until("> ");
    terminal.type("/bye\r");
    CHECK(terminal.exit_status() == 0);
}

TEST_CASE_METHOD(TerminalChat, "Ctrl-C stops the answer and not the program") {
    PseudoTerminal terminal(on_terminal({"-c", "65536"}));
    for (int turn = 0; turn < 2; ++turn) {
        terminal.read_until("> ");
        terminal.type("abc\r");
        terminal.read_until("\n");
        terminal.read_until("s");
        terminal.type("\x03");
    }
    CHECK_THAT(terminal.read_until("> "), !has_text("context"));
    terminal.type("/exit\r");
    CHECK(terminal.exit_status() == 0);
}

} // namespace
} // namespace backplane::test
