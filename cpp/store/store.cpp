#include "store/store.h"

#include <sys/resource.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <thread>

#include "runtime/error.h"
#include "runtime/fork.h"

namespace h5feed {
namespace {

using Lock = std::lock_guard<std::mutex>;

constexpr size_t kMaxOpen = 4096;
constexpr size_t kMinOpen = 2;
constexpr int kOpenAttempts = 20;

std::atomic<uint64_t> next_id{0};
std::atomic<size_t> ceiling{kMaxOpen};

// A quarter of the limit: workers pass each shared tensor as a descriptor too.
size_t capacity() {
  rlimit limit;
  const rlim_t allowed = getrlimit(RLIMIT_NOFILE, &limit) == 0 ? limit.rlim_cur : 256;
  return std::max(kMinOpen,
                  size_t(std::min<rlim_t>(allowed / (opens_twice() ? 8 : 4), ceiling.load())));
}

}  // namespace

Store::Store(std::vector<std::string> paths, std::vector<Identity> identities,
             std::vector<std::shared_ptr<OpenFile>> remotes)
    : paths_(std::move(paths)),
      identities_(std::move(identities)),
      id_(next_id++),
      slots_(paths_.size()) {
  require(paths_.size() == identities_.size(), "each path needs one identity");
  for (size_t i = 0; i < remotes.size(); ++i) {
    if ((slots_.at(i).remote = std::move(remotes[i]))) ++remote_count_;
  }
}

std::list<Store::Slot*>& Store::recent() {
  static auto* const slots = new std::list<Slot*>;
  return *slots;
}

// The caller closes `closing` after it has unlocked: close can block.
void Store::evict(size_t keep, Closing& closing) {
  while (recent().size() > keep) {
    closing.push_back(std::move(recent().back()->descriptor));
    recent().pop_back();
  }
}

bool Store::shrink() {
  Closing closing;
  Lock lock(fork_lock());
  if (recent().empty()) return false;
  ceiling = recent().size() / 2;
  evict(ceiling, closing);
  return true;
}

std::shared_ptr<OpenFile> Store::open(const std::string& path, const Identity& identity,
                                      bool is_copy) {
  for (int attempt = 1;; ++attempt) {
    try {
      return Descriptor::open(path, identity, is_copy);
    } catch (const ReadError& error) {
      if ((error.code != EMFILE && error.code != ENFILE) || attempt == kOpenAttempts) throw;
      // With nothing cached, other threads may still be about to let go of theirs.
      if (!shrink()) std::this_thread::sleep_for(std::chrono::milliseconds(attempt));
    }
  }
}

std::shared_ptr<OpenFile> Store::acquire(int64_t file) {
  Slot& slot = slots_.at(size_t(file));
  std::shared_ptr<OpenFile> inherited, fresh;
  std::shared_ptr<const Copy> copy;
  {
    Lock lock(fork_lock());
    if (slot.descriptor) {
      recent().splice(recent().begin(), recent(), slot.place);
      if (!slot.descriptor->is_stale()) return slot.descriptor;
      inherited = slot.descriptor;
    }
    if (!(copy = slot.copy) && slot.remote) return slot.remote;
  }
  latency_.time(0, [&] {
    try {
      if (inherited) fresh = inherited->reopen();
      if (copy && !fresh) fresh = open(copy->path, copy->identity, true);
    } catch (const ReadError&) {
      if (!copy) throw;
    }
    if (!fresh && !slot.remote)
      fresh = open(paths_[size_t(file)], identities_[size_t(file)], false);
  });
  const size_t keep = capacity();
  Closing closing;
  Lock lock(fork_lock());
  if (!fresh) {  // the copy of a remote file has gone
    if (slot.copy == copy) slot.copy = nullptr, ++remote_count_;
    if (slot.descriptor) closing.push_back(std::move(slot.descriptor)), recent().erase(slot.place);
    return slot.remote;
  }
  if (slot.copy != copy) return fresh;  // it was redirected meanwhile
  if (!slot.descriptor) slot.place = recent().insert(recent().begin(), &slot);
  closing.push_back(std::move(slot.descriptor));
  slot.descriptor = fresh;
  evict(keep, closing);
  return fresh;
}

void Store::redirect(int64_t file, std::string path, const Identity& identity) {
  Slot& slot = slots_.at(size_t(file));
  require(identity.size == size(file), "a copy has the size of its file");
  auto copy = std::make_shared<const Copy>(Copy{std::move(path), identity});
  std::shared_ptr<OpenFile> closing;
  Lock lock(fork_lock());
  if (slot.remote && !slot.copy) --remote_count_;
  slot.copy = std::move(copy);
  if ((closing = std::move(slot.descriptor))) recent().erase(slot.place);
}

size_t Store::depth(const Warmth& warmth) const {
  return std::min(std::max(warmth.latency.depth(), latency_.depth()), capacity() / 2);
}

size_t Store::most_open() { return std::max<size_t>(capacity() / 16, 1); }

void Store::close() {
  Closing closing;
  Lock lock(fork_lock());
  for (Slot& slot : slots_) {
    if (!slot.descriptor) continue;
    closing.push_back(std::move(slot.descriptor));
    recent().erase(slot.place);
  }
}

}  // namespace h5feed
