// A store is a numbered set of files. It alone knows their paths, their identities and their back
// ends. All stores in a process share one bounded cache of open files.
#pragma once

#include <list>
#include <memory>
#include <string>
#include <vector>

#include "store/descriptor.h"

namespace h5feed {

class Store {
 public:
  // `remotes` is empty, or has an element for each file, which is null for a local one.
  Store(std::vector<std::string> paths, std::vector<Identity> identities,
        std::vector<std::shared_ptr<OpenFile>> remotes);
  Store(const Store&) = delete;
  Store& operator=(const Store&) = delete;
  ~Store() { close(); }

  // This process's descriptor for a file. It stays open while the caller holds it, whatever
  // `close` or the cache does meanwhile.
  std::shared_ptr<OpenFile> acquire(int64_t file);

  // From now on, reads of a file go to this copy of it, for as long as that can be opened.
  void redirect(int64_t file, std::string path, const Identity& identity);

  // Whether reads, openings or checks wait long enough to be worth a thread each. A server's queue
  // needs none.
  bool slow(const Warmth& warmth) const {
    return !is_remote() && (warmth.latency.slow() || latency_.slow());
  }

  // Whether any file is read from a server, and not from a copy.
  bool is_remote() const { return remote_count_ > 0; }

  // How many files to work on at a time if they are slow.
  size_t depth(const Warmth& warmth) const;

  // How many files one thread may hold open.
  static size_t most_open();
  // Throws `changed` if one of its files has changed.
  void check(const OpenFile& file) {
    latency_.time(0, [&] { file.check(); });
  }

  // Releases the descriptors. They reopen on demand.
  void close();

  int64_t count() const { return int64_t(paths_.size()); }
  int64_t size(int64_t file) const { return identities_[size_t(file)].size; }
  // Never the same for two sets in one process.
  uint64_t id() const { return id_; }

  // Closes half of the process's cached descriptors and keeps the cache that small. Returns
  // whether there was one to close.
  static bool shrink();

 private:
  struct Copy {
    std::string path;
    Identity identity;
  };
  struct Slot {
    std::shared_ptr<const Copy> copy;
    std::shared_ptr<OpenFile> descriptor, remote;
    std::list<Slot*>::iterator place;
  };
  using Closing = std::vector<std::shared_ptr<OpenFile>>;

  static std::list<Slot*>& recent();
  static void evict(size_t keep, Closing& closing);
  std::shared_ptr<OpenFile> open(const std::string& path, const Identity& identity, bool is_copy);

  const std::vector<std::string> paths_;
  const std::vector<Identity> identities_;
  const uint64_t id_;
  std::vector<Slot> slots_;
  std::atomic<int64_t> remote_count_{0};
  Latency latency_;  // of opening and checking
};

}  // namespace h5feed
