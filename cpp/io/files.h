// A numbered set of files. All sets in a process share one bounded cache of descriptors.
#pragma once

#include <list>
#include <memory>
#include <string>
#include <vector>

#include "io/descriptor.h"

namespace h5feed {

class Files {
 public:
  Files(std::vector<std::string> paths, std::vector<Identity> identities);
  Files(const Files&) = delete;
  Files& operator=(const Files&) = delete;
  ~Files() { close(); }

  // This process's descriptor for a file. It stays open while the caller holds it, whatever
  // `close` or the cache does meanwhile.
  std::shared_ptr<Descriptor> acquire(int64_t file);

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
  struct Slot {
    std::shared_ptr<Descriptor> descriptor;
    std::list<Slot*>::iterator place;
  };
  using Closing = std::vector<std::shared_ptr<Descriptor>>;

  static std::list<Slot*>& recent();
  static void evict(size_t keep, Closing& closing);
  std::shared_ptr<Descriptor> open(size_t file) const;

  const std::vector<std::string> paths_;
  const std::vector<Identity> identities_;
  const uint64_t id_;
  std::vector<Slot> slots_;
};

}  // namespace h5feed
