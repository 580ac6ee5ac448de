#include "http.hpp"

#include <algorithm>
#include <charconv>
#include <exception>
#include <stdexcept>

#include <curl/curl.h>
#include <fmt/core.h>

#include "file_error.hpp"
#include "words.hpp"

namespace backplane::hub {
namespace {

constexpr long connect_seconds = 10;
constexpr long stall_seconds = 120; // a mirror may fetch a file before it answers

struct Transfer {
    CURL *curl;
    const Request &request;
    Response response;
    std::exception_ptr error; // which must not unwind through libcurl
};

size_t on_body(char *bytes, size_t, size_t size, void *context) {
    auto &transfer = *static_cast<Transfer *>(context);
    try {
        curl_easy_getinfo(transfer.curl, CURLINFO_RESPONSE_CODE, &transfer.response.status);
        if (transfer.response.status < 300) {
            transfer.request.receive(transfer.response, {bytes, size});
        }
        return size;
    } catch (...) {
        transfer.error = std::current_exception();
        return 0;
    }
}

size_t on_header(char *bytes, size_t, size_t size, void *context) {
    auto &headers = static_cast<Transfer *>(context)->response.headers;
    const std::string line(bytes, size);
    if (line.starts_with("HTTP/")) {
        // The other headers of a redirect say nothing about the file.
        std::erase_if(headers, [](const auto &header) {
            return header.first != "etag" && !header.first.starts_with("x-linked-");
        });
    } else if (const size_t colon = line.find(':'); colon != std::string::npos) {
        std::string value = line.substr(colon + 1);
        value.erase(value.find_last_not_of(" \t\r\n") + 1).erase(0, value.find_first_not_of(" \t"));
        headers[lower_case(line.substr(0, colon))] = value;
    }
    return size;
}

// Returns "" if the URL is malformed or has no such part.
std::string url_part(const std::string &url, CURLUPart part) {
    const std::unique_ptr<CURLU, void (*)(CURLU *)> parsed(curl_url(), curl_url_cleanup);
    char *text = nullptr;
    curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(),
                 CURLU_GUESS_SCHEME | CURLU_NON_SUPPORT_SCHEME);
    curl_url_get(parsed.get(), part, &text, 0);
    const std::unique_ptr<char, void (*)(void *)> owner(text, curl_free);
    return text ? text : "";
}

// Names the proxy for messages, without the password that its URL may hold. libcurl decides whether
// to use it, but tells so only from version 8.7 on.
std::string proxy_name(const Environment &environment) {
    const std::string host = '.' + lower_case(url_part(environment.endpoint, CURLUPART_HOST));
    const auto exempts_host = [&](std::string entry) {
        std::erase(entry, ' ');
        return entry == "*" || host.ends_with(lower_case(entry[0] == '.' ? entry : '.' + entry));
    };
    if (environment.proxy.empty() ||
        std::ranges::any_of(split_list(environment.no_proxy, ','), exempts_host)) {
        return "";
    }
    const std::string name = url_part(environment.proxy, CURLUPART_HOST);
    const std::string port = url_part(environment.proxy, CURLUPART_PORT);
    return name.empty() ? "(a malformed URL)" : port.empty() ? name : name + ':' + port;
}

Response::Cause cause_of(CURLcode outcome) {
    switch (outcome) {
    case CURLE_COULDNT_RESOLVE_PROXY:
    case CURLE_COULDNT_RESOLVE_HOST:
    case CURLE_COULDNT_CONNECT:
        return Response::Cause::no_server;
    case CURLE_GOT_NOTHING:
    case CURLE_HTTP2:
    case CURLE_HTTP2_STREAM:
    case CURLE_OPERATION_TIMEDOUT:
    case CURLE_PARTIAL_FILE:
    case CURLE_RECV_ERROR:
    case CURLE_SEND_ERROR:
        return Response::Cause::broken;
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
        return Response::Cause::certificate;
    default:
        return Response::Cause::other;
    }
}

// Fills in why a transfer failed, if it did.
void explain_outcome(CURL *curl, CURLcode outcome, Response &response) {
    long tunnel_status = 0;
    curl_off_t connect_time = 0;
    curl_easy_getinfo(curl, CURLINFO_HTTP_CONNECTCODE, &tunnel_status);
    curl_easy_getinfo(curl, CURLINFO_CONNECT_TIME_T, &connect_time);
    if (outcome != CURLE_OK && tunnel_status >= 300) {
        response.status = 0;
        response.cause = Response::Cause::no_server;
        response.failure = fmt::format("the proxy answered with HTTP status {}", tunnel_status);
    } else if (response.status >= 300 &&
               (outcome == CURLE_OK || outcome == CURLE_HTTP_RETURNED_ERROR)) {
        response.cause = Response::Cause::status;
        response.failure = fmt::format("HTTP status {}", response.status);
        if (const std::string reason = response.header("x-error-message"); !reason.empty()) {
            response.failure += fmt::format(" ({})", printable(reason));
        }
    } else if (outcome != CURLE_OK) {
        const bool never_connected =
            outcome == CURLE_OPERATION_TIMEDOUT && connect_time == 0 && response.status == 0;
        response.cause = never_connected ? Response::Cause::no_server : cause_of(outcome);
        response.failure = curl_easy_strerror(outcome);
    }
}

} // namespace

std::optional<uint64_t> Response::number_header(const std::string &name) const {
    const std::string text = header(name);
    uint64_t number = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
    return error == std::errc() && *end == '\0' ? std::optional(number) : std::nullopt;
}

Http::Http(const Environment &environment)
    : proxy_(proxy_name(environment)), curl_(curl_easy_init(), curl_easy_cleanup) {
    CURL *curl = curl_.get();
    if (!curl) {
        throw std::runtime_error("libcurl could not be started");
    }
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "backplane");
    curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
    curl_easy_setopt(curl, CURLOPT_REDIR_PROTOCOLS_STR,
                     environment.endpoint.starts_with("https:") ? "https" : "http,https");
    // Windows would refuse a certificate whose revocation list is out of reach, as a proxy's often
    // is.
    curl_easy_setopt(curl, CURLOPT_SSL_OPTIONS, long{CURLSSLOPT_REVOKE_BEST_EFFORT});
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXREDIRS, 10L);
    curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, connect_seconds);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_ACCEPT_ENCODING, "identity");
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L << 10);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    if (!environment.token.empty()) {
        // libcurl withholds credentials once a redirect changes the scheme, the host or the port.
        curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, environment.token.c_str());
    }
    if (!environment.proxy.empty()) {
        // On its own, libcurl would ignore HTTP_PROXY in capitals. It still obeys no_proxy.
        curl_easy_setopt(curl, CURLOPT_PROXY, environment.proxy.c_str());
    }
    if (!environment.ca_file.empty()) {
        curl_easy_setopt(curl, CURLOPT_CAINFO, environment.ca_file.c_str());
    }
    if (!environment.ca_directory.empty()) {
        curl_easy_setopt(curl, CURLOPT_CAPATH, environment.ca_directory.c_str());
    }
}

Response Http::send(const Request &request) {
    CURL *curl = curl_.get();
    Transfer transfer{curl, request};
    const std::string range = fmt::format("{}-", request.from);
    curl_easy_setopt(curl, CURLOPT_URL, request.url.c_str());
    curl_easy_setopt(curl, request.receive ? CURLOPT_HTTPGET : CURLOPT_NOBODY, 1L);
    curl_easy_setopt(curl, CURLOPT_RANGE, request.from > 0 ? range.c_str() : nullptr);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, request.timeout.value_or(stall_seconds));
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, &transfer);

    const CURLcode outcome = curl_easy_perform(curl);
    if (transfer.error) {
        std::rethrow_exception(transfer.error);
    }
    Response &response = transfer.response;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &response.status);
    explain_outcome(curl, outcome, response);
    // libcurl reads both forms of Retry-After, but gives 0 also where there is none.
    curl_off_t wait = 0;
    curl_easy_getinfo(curl, CURLINFO_RETRY_AFTER, &wait);
    if (wait > 0 || response.header("retry-after") == "0") {
        response.retry_after = wait;
    }
    return std::move(response);
}

std::string Http::escape_path(std::string_view path) const {
    std::string result;
    for (const char &c : path) {
        const std::unique_ptr<char, void (*)(void *)> escaped(curl_easy_escape(curl_.get(), &c, 1),
                                                              curl_free);
        result += c == '/' ? "/" : escaped.get();
    }
    return result;
}

} // namespace backplane::hub
