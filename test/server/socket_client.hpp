// A TCP connection to a server on the loopback, for tests that choose every byte.
#pragma once

#include <cerrno>
#include <string>
#include <system_error>

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

namespace backplane::test {

class SocketClient {
public:
    explicit SocketClient(uint16_t port, std::string_view text = "")
        : socket_(::socket(AF_INET, SOCK_STREAM, 0)) {
        const timeval patience{.tv_sec = 60};
        ::setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
        const sockaddr_in address{
            .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
        if (::connect(socket_, reinterpret_cast<const sockaddr *>(&address), sizeof address) != 0) {
            const int error = errno;
            ::close(socket_);
            throw std::system_error(error, std::generic_category(), "cannot connect");
        }
        send(text);
    }

    ~SocketClient() { ::close(socket_); }

    SocketClient(const SocketClient &) = delete;
    SocketClient &operator=(const SocketClient &) = delete;

    // Returns false if the server has closed the connection.
    bool send(std::string_view text) {
        return ::send(socket_, text.data(), text.size(), MSG_NOSIGNAL) >= 0;
    }

    // Returns what comes up to and with `end`, or all of it if the server closes the connection
    // first. Throws if the server stays silent.
    std::string read_through(std::string_view end) {
        while (received_.find(end) == std::string::npos && receive()) {
        }
        const size_t found = received_.find(end);
        return take(found == std::string::npos ? found : found + end.size());
    }

    // Likewise returns `size` bytes.
    std::string read(size_t size = std::string::npos) {
        while (received_.size() < size && receive()) {
        }
        return take(size);
    }

private:
    bool receive() {
        char buffer[1 << 14];
        const ssize_t size = ::recv(socket_, buffer, sizeof buffer, 0);
        if (size < 0 && errno != ECONNRESET) {
            throw std::system_error(errno, std::generic_category(), "the server is silent");
        }
        received_.append(buffer, size > 0 ? size : 0);
        return size > 0;
    }

    std::string take(size_t size) {
        std::string text = received_.substr(0, size);
        received_.erase(0, size);
        return text;
    }

    const int socket_;
    std::string received_;
};

} // namespace backplane::test
