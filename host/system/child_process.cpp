#include "child_process.hpp"

#include <algorithm>

#include <fmt/core.h>

namespace backplane {

std::string packet_of(const Message &message) {
    std::string packet;
    for (const std::string &field : message) {
        packet.append(field).push_back('\0');
    }
    return packet;
}

Message message_in(std::string_view packet) {
    Message message;
    for (size_t start = 0; start < packet.size(); start += message.back().size() + 1) {
        message.emplace_back(packet.substr(start, packet.find('\0', start) - start));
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
