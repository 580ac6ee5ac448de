#include "http.hpp"

#include <algorithm>
#include <cctype>
#include <exception>
#include <stdexcept>

#include <curl/curl.h>

namespace backplane::hub {
namespace {

constexpr long connect_seconds = 10;
constexpr long stall_seconds = 120; // a mirror may fetch a file before it answers

struct Transfer {
    const Request &request;
    Response response;
    std::exception_ptr error; // which must not unwind through libcurl
};

size_t on_body(char *bytes, size_t, size_t size, void *context) {
    auto &transfer = *static_cast<Transfer *>(context);
    try {
        transfer.request.receive({bytes, size});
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
        headers.erase("content-length"); // that of a redirect says nothing of the file
    } else if (const size_t colon = line.find(':'); colon != std::string::npos) {
        std::string name = line.substr(0, colon);
        std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
        std::string value = line.substr(colon + 1);
        value.erase(value.find_last_not_of(" \t\r\n") + 1).erase(0, value.find_first_not_of(" \t"));
        headers[name] = value;
    }
    return size;
}

} // namespace

Http::Http(const Environment &environment) : curl_(curl_easy_init(), curl_easy_cleanup) {
    CURL *curl = curl_.get();
    if (!curl) {
        throw std::runtime_error("libcurl could not be started");
    }
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "backplane");
    curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
    curl_easy_setopt(curl, CURLOPT_REDIR_PROTOCOLS_STR,
                     environment.endpoint.starts_with("https:") ? "https" : "http,https");
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXREDIRS, 10L);
    curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, connect_seconds);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, stall_seconds);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L << 10);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    if (!environment.token.empty()) {
        // libcurl withholds credentials once a redirect changes the scheme, the host or the port.
        curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, environment.token.c_str());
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
    Transfer transfer{request};
    curl_easy_setopt(curl, CURLOPT_URL, request.url.c_str());
    curl_easy_setopt(curl, request.receive ? CURLOPT_HTTPGET : CURLOPT_NOBODY, 1L);
    curl_easy_setopt(curl, CURLOPT_RESUME_FROM_LARGE, static_cast<curl_off_t>(request.from));
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, &transfer);

    const CURLcode outcome = curl_easy_perform(curl);
    if (transfer.error) {
        std::rethrow_exception(transfer.error);
    }
    Response &response = transfer.response;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &response.status);
    if (outcome == CURLE_HTTP_RETURNED_ERROR || (outcome == CURLE_OK && response.status >= 300)) {
        response.failure = "HTTP status " + std::to_string(response.status);
    } else if (outcome != CURLE_OK) {
        response.failure = curl_easy_strerror(outcome);
    }
    response.refused_range = outcome == CURLE_RANGE_ERROR;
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
