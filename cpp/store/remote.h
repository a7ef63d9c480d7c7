// The back end for URLs: one version of one object on an HTTP server. It follows redirects, renews
// addresses that expire, retries what may pass, and accepts only the bytes that it asked for.
#pragma once

#include <vector>

#include "http/transfer.h"
#include "runtime/bytes.h"
#include "store/backend.h"

namespace h5feed {

// The `code` of a `Fault::remote` is an HTTP status, or else one of these.
enum RemoteFailure {
  kNoConnection = -1,
  kUntrusted = -2,
  kNoRanges = -3,
  kBadRedirect = -4,
  kBadReply = -5,
};

struct Version {
  int64_t size = -1;
  std::string etag, modified;
  bool has_ranges = true;
};

class Remote final : public OpenFile {
 public:
  // `resolved` is where the origin redirects to, if that is known. Python signs the origin anew if
  // `signer` is not 0. A request is retried for so many `seconds`.
  Remote(Address origin, const std::string& resolved, Version version, int64_t signer,
         double seconds);

  // Finds out the version, and returns up to `size` of the first bytes. No other thread may be
  // using the object yet.
  std::string probe(int64_t size);
  // Writes all of the object to a file, in one request without a range.
  void download(int descriptor);
  // Reads ranges at the same time. Each is an offset, and where its bytes go.
  void read(const std::vector<std::pair<int64_t, Bytes>>& ranges) const;

  const Version& version() const { return version_; }
  std::string resolved() const;

  // Threads of the core never enter Python. So they leave their `signer` here, and wait until a
  // thread that came from Python has called `set_origin`.
  static std::vector<int64_t> take_signers();
  void set_origin(const std::string& url);

  int64_t size() const override { return version_.size; }
  void check() const override {}  // each reply is checked
  void read(int64_t offset, int64_t size, std::byte* out) const override;
  bool is_stale() const override { return false; }
  bool is_remote() const override { return true; }
  MakeQueue queue(bool direct) override;

 private:
  struct Attempt;
  class Requests;
  using Shared = std::shared_ptr<const Address>;

  Shared get(const Shared& member) const;
  // Replaces an address that was refused, unless another thread does.
  void renew(const Shared& refused) const;
  void await_signature() const;
  Shared resolve() const;
  Reply fetch(const std::shared_ptr<Attempt>& attempt) const;
  // Returns true if the attempt is over, false if it is to be made again, or throws.
  bool settle(Attempt& attempt) const;
  void check_version(const Reply& reply) const;

  Version version_;
  const int64_t signer_;
  const Clock::duration patience_;
  // `fork_lock` guards these three.
  Shared origin_;
  const std::shared_ptr<Shared> address_;
  mutable uint64_t renewed_in_ = 0;  // one more than the generation whose thread is renewing
  mutable std::atomic<bool> resolves_by_get_{false};
};

}  // namespace h5feed
