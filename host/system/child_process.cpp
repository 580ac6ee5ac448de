#include "child_process.hpp"

#include <algorithm>

#include <fmt/core.h>

namespace backplane {

// Within a field, the bytes 0 and 1 travel as a 1 and then their digit.
std::string packet_of(const Message &message) {
    std::string packet;
    for (const std::string &field : message) {
        const size_t start = packet.size();
        packet.resize(start + 2 * field.size() + 1);
        char *out = &packet[start];
        for (const char byte : field) {
            const bool is_escaped = byte == 0 || byte == 1;
            *out = 1;
            out += is_escaped ? 1 : 0;
            *out++ = static_cast<char>(is_escaped ? '0' + byte : byte);
        }
        packet.resize(out - packet.data() + 1);
    }
    return packet;
}

Message message_in(std::string_view packet) {
    Message message;
    while (!packet.empty()) {
        std::string &field = message.emplace_back(packet.substr(0, packet.find('\0')));
        packet.remove_prefix(std::min(field.size() + 1, packet.size()));
        char *out = field.data();
        for (const char *in = out, *end = in + field.size(); in != end; ++in) {
            *out++ = static_cast<char>(*in == 1 && in + 1 != end ? *++in - '0' : *in);
        }
        field.resize(out - field.data());
    }
    return message;
}

Deadline deadline_in(double seconds) {
    constexpr double year = 365 * 86400; // keeps the count of nanoseconds from overflowing
    const std::chrono::duration<double> time(std::min(seconds, year));
    return Deadline::clock::now() + std::chrono::duration_cast<Deadline::duration>(time);
}

std::string Ending::text() const {
    if (!crash.empty()) {
        return "crashed with " + crash;
    }
    return status ? fmt::format("called exit({})", *status) : "ended its process";
}

void ChildProcess::hear_output(std::string_view piece) {
    constexpr size_t max_last_words = 200;
    if (echo_) {
        std::fwrite(piece.data(), 1, piece.size(), echo_);
    }
    output_tail_.append(piece);
    output_tail_.erase(0, output_tail_.size() - std::min(output_tail_.size(), max_last_words));
}

// Leaves out the characters that could steer a terminal.
void ChildProcess::note_last_words() {
    std::string &text = ending_.last_words = output_tail_;
    text.erase(text.find_last_not_of(" \t\r\n") + 1);
    text.erase(0, text.rfind('\n') + 1);
    std::ranges::replace_if(text, [](unsigned char c) { return c < ' ' || c > '~'; }, '?');
    text.erase(0, text.find_first_not_of(' '));
}

} // namespace backplane
