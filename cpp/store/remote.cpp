#include "store/remote.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <set>
#include <thread>

#include "http/client.h"
#include "http/curl.h"
#include "runtime/checkpoint.h"
#include "runtime/error.h"
#include "runtime/fork.h"
#include "runtime/tasks.h"

namespace h5feed {
namespace {

using namespace std::chrono_literals;
using Lock = std::lock_guard<std::mutex>;
using Kind = Transfer::Kind;
using Seconds = std::chrono::duration<double>;

constexpr int kMostRedirects = 10;
// Of replies that are refusals, or are wrong. An object that has been read before gets more
// chances.
constexpr int kMostRefusals = 10, kMostFirstRefusals = 3;
constexpr int kLeastAttempts = 3;
constexpr double kFirstDelay = 0.02, kLongestDelay = 4, kLongestRetryAfter = 600;
constexpr auto kFirstContact = 1s;  // a host that has never answered is probably a mistake
constexpr int64_t kLongestRequest = 8 << 20;

struct Signers {
  std::mutex mutex;
  std::set<int64_t> wanted;
};

[[noreturn]] void fail(int code, const std::string& detail = "") {
  throw ReadError(Fault::remote, detail, code);
}

// The scheme, the host and the port.
std::string server_of(const std::string& url) {
  const size_t start = std::min(url.find("://"), url.size() - 3) + 3;
  std::string server = url.substr(0, url.find_first_of("/?#", start));
  for (char& each : server) each = char(std::tolower(static_cast<unsigned char>(each)));
  return server;
}

// The headers may be credentials, so no other server gets them.
std::shared_ptr<const Address> moved(const Address& origin, const std::string& url) {
  Address address{url, {}, origin.certificates};
  if (server_of(url) == server_of(origin.url)) address.headers = origin.headers;
  return std::make_shared<const Address>(std::move(address));
}

bool is_redirect(const Reply& reply) { return reply.status / 100 == 3 && !reply.location.empty(); }

bool may_pass(int status) {
  return status == 408 || status == 429 || (status >= 500 && status != 501 && status != 505);
}

void pause_briefly() {
  checkpoint();
  std::this_thread::sleep_for(2ms);
}

}  // namespace

// A request, through all the times that it is made.
struct Remote::Attempt : Transfer {
  const Remote* remote = nullptr;
  size_t tag = 0;
  Scratch memory;  // for one that has no other place
  int failures = 0, refusals = 0;
  Clock::time_point first_failure;

  // Sets the time of the next attempt. Returns false if there is to be none.
  bool back_off(Clock::duration patience) {
    const Clock::time_point now = Clock::now();
    if (failures++ == 0) first_failure = now;
    if (failures >= kLeastAttempts && now - first_failure > patience) return false;
    if (double(reply.retry_after) > kLongestRetryAfter) return false;
    // The clock's last digits keep requests that failed together from coming back together.
    const double spread = 0.5 + double(now.time_since_epoch() / 1us % 100) / 200;
    const double delay = std::min(kFirstDelay * std::pow(1.5, failures), kLongestDelay) * spread;
    not_before = now + std::chrono::ceil<Clock::duration>(
                           Seconds(std::max(delay, double(reply.retry_after))));
    return true;
  }
};

class Remote::Requests final : public Queue {
 public:
  bool start(OpenFile& file, int64_t offset, int64_t size, std::byte* target, size_t tag) override {
    add(static_cast<Remote&>(file), offset, {target, size}, tag);
    return true;
  }

  void add(const Remote& remote, int64_t offset, Bytes out, size_t tag) {
    if (offset + out.size > remote.size())
      throw ReadError(Fault::truncated, "no data at byte " + std::to_string(offset + out.size - 1));
    const auto attempt = std::make_shared<Attempt>();
    attempt->offset = offset, attempt->size = out.size, attempt->tag = tag;
    attempt->out = out.data ? out.data : attempt->memory.reserve(out.size);
    send(remote, attempt);
  }

  void send(const Remote& remote, const std::shared_ptr<Attempt>& attempt) {
    attempt->remote = &remote, attempt->longest_stall = remote.patience_ / 3;
    if (attempt->kind == Kind::range || attempt->kind == Kind::whole) {
      if (!remote.get(*remote.address_)) remote.renew(nullptr);
      attempt->latest_address = remote.address_;
      // A weak tag never matches, but it can still be compared with that of the reply.
      if (remote.version_.etag.rfind('"', 0) == 0) attempt->if_match = remote.version_.etag;
    }
    ++traffic.requests;
    transfers_.start(attempt);
  }

  Arrival next() override {
    for (;;) {
      latest_ = std::static_pointer_cast<Attempt>(transfers_.next());
      try {
        if (latest_->remote->settle(*latest_)) break;
        ++traffic.retries;
        send(*latest_->remote, latest_);
      } catch (const ReadError&) {
        return {latest_->tag, nullptr, std::current_exception()};
      }
    }
    if (latest_->wants_body()) traffic.bytes += latest_->reply.received;
    return {latest_->tag, latest_->out};
  }

  void finish_one() {
    if (const std::exception_ptr error = next().error) std::rethrow_exception(error);
  }

 private:
  Transfers transfers_;
  std::shared_ptr<Attempt> latest_;
};

Remote::Remote(Address origin, const std::string& resolved, Version version, int64_t signer,
               double seconds)
    : version_(std::move(version)),
      signer_(signer),
      patience_(std::chrono::ceil<Clock::duration>(Seconds(seconds))),
      origin_(std::make_shared<const Address>(std::move(origin))),
      address_(std::make_shared<Shared>(resolved.empty() ? nullptr : moved(*origin_, resolved))) {}

// Addresses

Remote::Shared Remote::get(const Shared& member) const {
  const Lock lock(fork_lock());
  return member;
}

std::string Remote::resolved() const {
  const Shared known = get(*address_);
  return known ? known->url : "";
}

void Remote::renew(const Shared& refused) const {
  for (;; pause_briefly()) {
    const Lock lock(fork_lock());
    if (*address_ != refused) return;
    if (std::exchange(renewed_in_, generation() + 1) != generation() + 1) break;
  }
  const auto publish = [&](Shared address) {
    const Lock lock(fork_lock());
    *address_ = std::move(address), renewed_in_ = 0;
  };
  try {
    if (signer_ && refused) await_signature();
    publish(resolve());
  } catch (const std::exception&) {
    publish(refused);
    throw;
  }
}

void Remote::await_signature() const {
  Signers& signers = process_local<Signers>();
  // It asks again and again, because an interrupt may end the signing.
  for (const Shared old = get(origin_); get(origin_) == old; pause_briefly()) {
    const Lock lock(signers.mutex);
    signers.wanted.insert(signer_);
  }
  const Lock lock(signers.mutex);
  signers.wanted.erase(signer_);
}

std::vector<int64_t> Remote::take_signers() {
  Signers& signers = process_local<Signers>();
  const Lock lock(signers.mutex);
  const std::set<int64_t> wanted = std::exchange(signers.wanted, {});
  return {wanted.begin(), wanted.end()};
}

void Remote::set_origin(const std::string& url) {
  Address origin = *get(origin_);
  origin.url = url;
  const Shared shared = std::make_shared<const Address>(std::move(origin));
  const Lock lock(fork_lock());
  origin_ = shared;
}

// These requests have no range, since a server may sign its redirect for that range alone.
Remote::Shared Remote::resolve() const {
  const Shared origin = get(origin_);
  Shared address = moved(*origin, origin->url);
  if (signer_ && !resolves_by_get_) return address;  // a signature for GET refuses HEAD
  for (int hops = 0; hops <= kMostRedirects; ++hops) {
    const auto attempt = std::make_shared<Attempt>();
    attempt->kind = resolves_by_get_ ? Kind::headers : Kind::head, attempt->address = address;
    const Reply reply = fetch(attempt);
    if (!is_redirect(reply)) return address;
    const auto has = [](const std::string& url, const char* scheme) {
      return server_of(url).rfind(scheme, 0) == 0;
    };
    if (!has(reply.location, "https://") && !has(reply.location, "http://"))
      fail(kBadRedirect, "to an address that is neither HTTP nor HTTPS");
    if (has(address->url, "https://") && !has(reply.location, "https://"))
      fail(kBadRedirect, "from HTTPS to unencrypted HTTP");
    address = moved(*origin, reply.location);
  }
  fail(kBadRedirect, "more than " + std::to_string(kMostRedirects) + " times");
}

// Replies

void Remote::check_version(const Reply& reply) const {
  if (version_.size < 0) return;
  const int64_t size = reply.status == 200 ? reply.length : reply.total;
  if (size >= 0 && size != version_.size && !reply.is_encoded) {
    throw ReadError(Fault::changed, "its size went from " + std::to_string(version_.size) + " to " +
                                        std::to_string(size) + " bytes");
  }
  const auto differ = [](const std::string& a, const std::string& b) {
    return !a.empty() && !b.empty() && a != b;
  };
  const bool has_tags = !version_.etag.empty() && !reply.etag.empty();
  if (reply.status == 412 ||
      (has_tags ? differ(version_.etag, reply.etag) : differ(version_.modified, reply.modified)))
    throw ReadError(Fault::changed, "it was replaced");
}

bool Remote::settle(Attempt& attempt) const {
  const Reply& reply = attempt.reply;
  const int status = reply.status, failure = reply.failure;
  const bool is_probe = version_.size < 0;
  if (attempt.write_error) throw ReadError(Fault::system, "writing its copy", attempt.write_error);
  if (failure == curl::kBadCertificate || failure == curl::kBadCertificateFile)
    fail(kUntrusted, describe_failure(failure));
  if (failure == curl::kBadUrl || failure == curl::kBadProtocol)
    fail(kNoConnection, describe_failure(failure));
  // Some servers cannot answer HEAD. The GET that follows shows whether that is all.
  if (attempt.kind == Kind::head && attempt.failures > 0) return true;
  if (failure || may_pass(status)) {
    const bool is_absent = failure == curl::kUnknownHost || failure == curl::kNotConnected;
    if (attempt.back_off(is_probe && is_absent ? kFirstContact : patience_)) return false;
    const std::string tries = ", in " + std::to_string(attempt.failures) + " attempts";
    if (!failure) fail(status, tries);
    fail(kNoConnection,
         (failure == curl::kTimedOut ? "the server stalled" : describe_failure(failure)) + tries);
  }
  if (attempt.kind == Kind::head || attempt.kind == Kind::headers) return true;

  const bool has_content = status == 200 || status == 206 || status == 416;
  if (status == 412 || (has_content && !reply.is_encoded)) check_version(reply);
  if (is_probe && status != 206 && has_content && !reply.is_encoded) return true;
  const int64_t expected = is_probe ? std::min(attempt.size, reply.total) : attempt.size;
  const bool is_all =
      status == 200 ? attempt.size == version_.size : reply.last - reply.first + 1 == expected;
  if (attempt.wants_body() && is_all && reply.received == expected) return true;

  const bool is_direct = attempt.address->url == get(origin_)->url;
  const int most = !is_probe                        ? kMostRefusals
                   : is_direct && status / 100 == 4 ? 1
                                                    : kMostFirstRefusals;
  if (++attempt.refusals < most && (version_.has_ranges || status != 200)) {
    attempt.back_off(Clock::duration::max());
    // Some servers redirect only a GET, or sign the redirect for the method that asked.
    if (is_redirect(reply) || (is_probe && status / 100 == 4)) resolves_by_get_ = true;
    if (!has_content) renew(attempt.address);
    return false;
  }
  if (reply.is_encoded && has_content) fail(kBadReply, "is compressed for the transfer");
  if (status == 200) fail(kNoRanges);
  if (has_content) fail(kBadReply, "does not hold the range that was asked for");
  if (is_redirect(reply)) fail(kBadRedirect, "each request for a range anew");
  if (!is_probe && (status == 404 || status == 410))
    throw ReadError(Fault::changed, "it was deleted or moved");
  fail(status);
}

// Reads

Reply Remote::fetch(const std::shared_ptr<Attempt>& attempt) const {
  Requests requests;
  requests.send(*this, attempt);
  requests.finish_one();
  return attempt->reply;
}

std::string Remote::probe(int64_t size) {
  require(version_.size < 0 && size > 0, "the version is known already");
  std::string start(size_t(size), '\0');
  const auto attempt = std::make_shared<Attempt>();
  attempt->size = size, attempt->out = reinterpret_cast<std::byte*>(start.data());
  const Reply reply = fetch(attempt);
  // A server may answer so to a range that covers all of the object, and still know ranges.
  if (reply.status == 200 && size > 1) return probe(1);
  const int64_t total = reply.status == 206 ? reply.total : reply.status == 416 ? 0 : reply.length;
  if (total < 0 || total >= kMaxSize) fail(kBadReply, "does not say how large the file is");
  version_ = {total, reply.etag, reply.modified, reply.status != 200 || total <= 1};
  start.resize(reply.status == 206 ? size_t(reply.received) : 0);
  return start;
}

void Remote::download(int descriptor) {
  const auto attempt = std::make_shared<Attempt>();
  attempt->kind = Kind::whole, attempt->size = size(), attempt->descriptor = descriptor;
  fetch(attempt);
}

void Remote::read(const std::vector<std::pair<int64_t, Bytes>>& ranges) const {
  Requests requests;
  size_t count = 0;
  for (const auto& [offset, out] : ranges) {
    for (int64_t at = 0; at < out.size; at += kLongestRequest, ++count)
      requests.add(*this, offset + at, {out.data + at, std::min(out.size - at, kLongestRequest)},
                   0);
  }
  while (count-- > 0) requests.finish_one();
}

void Remote::read(int64_t offset, int64_t size, std::byte* out) const {
  if (size > 0) read({{offset, {out, size}}});
}

OpenFile::MakeQueue Remote::queue(bool) {
  return []() -> std::unique_ptr<Queue> { return std::make_unique<Requests>(); };
}

}  // namespace h5feed
