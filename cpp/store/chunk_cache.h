// Decoded chunks, least recently used first out, within one byte budget for the process.
#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "runtime/bytes.h"

namespace h5feed {

struct ChunkKey {
  uint64_t files;  // Store::id
  int64_t file;
  int64_t address;
  int64_t size;  // decoded; 0 for the directory of a heap collection, which finds its own size

  bool operator==(const ChunkKey& other) const {
    return files == other.files && file == other.file && address == other.address &&
           size == other.size;
  }
  struct Hash {
    size_t operator()(const ChunkKey& key) const {
      return size_t((key.files * 1000003 + uint64_t(key.file)) * 0x9E3779B97F4A7C15u +
                    uint64_t(key.address));
    }
  };
};

class ChunkCache {
 public:
  using Chunk = std::shared_ptr<Scratch>;

  static ChunkCache& instance();
  static void set_budget(int64_t bytes);

  // The chunk, filled by `load` if need be. Of threads that want the same one, only one loads it.
  // `load` runs with no lock held.
  Chunk get(const ChunkKey& key, const std::function<void(Scratch&)>& load);

  // The same in two steps. If the chunk is not there and nobody is loading it, the caller gets the
  // claim to it, and has to `fill` or `release` it. Null unless the chunk is there.
  Chunk find_or_claim(const ChunkKey& key, bool& is_claimed);
  // It ends the claim even if it throws.
  Chunk fill(const ChunkKey& key, const std::function<void(Scratch&)>& load);
  void release(const ChunkKey& key);
  // Null unless the chunk is there, and has been loaded.
  Chunk find(const ChunkKey& key);
  bool contains(const ChunkKey& key);

  // Drops the chunks of one set of files.
  void forget(uint64_t files);

 private:
  struct Entry {
    Chunk chunk;  // null while it loads
    std::list<ChunkKey>::iterator place;
  };

  Chunk make_room(int64_t size);

  std::mutex mutex_;
  std::condition_variable loaded_;
  std::unordered_map<ChunkKey, Entry, ChunkKey::Hash> entries_;
  std::list<ChunkKey> recent_;
  int64_t used_ = 0;
};

}  // namespace h5feed
