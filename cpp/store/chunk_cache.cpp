#include "store/chunk_cache.h"

#include "runtime/fork.h"

namespace h5feed {
namespace {

// Bookkeeping for one entry. Without it, tiny chunks would overrun the budget many times.
constexpr int64_t kOverhead = 256;

std::atomic<int64_t> budget{0};

}  // namespace

ChunkCache& ChunkCache::instance() { return process_local<ChunkCache>(); }

void ChunkCache::set_budget(int64_t bytes) { budget = bytes; }

// Returns an evicted chunk of the same size, if there is one: fresh memory costs page faults.
ChunkCache::Chunk ChunkCache::make_room(int64_t size) {
  Chunk spare;
  while (!recent_.empty() && used_ + size + kOverhead > budget) {
    const auto oldest = entries_.find(recent_.back());
    if (size > 0 && oldest->first.size == size && oldest->second.chunk.use_count() == 1) {
      spare = oldest->second.chunk;
    }
    used_ -= oldest->second.chunk->capacity() + kOverhead;
    entries_.erase(oldest);
    recent_.pop_back();
  }
  return spare;
}

ChunkCache::Chunk ChunkCache::get(const ChunkKey& key, const std::function<void(Scratch&)>& load) {
  const int64_t cost = key.size + kOverhead;
  if (cost > budget) {
    auto chunk = std::make_shared<Scratch>();
    load(*chunk);
    return chunk;
  }
  std::unique_lock<std::mutex> lock(mutex_);
  for (auto found = entries_.find(key); found != entries_.end(); found = entries_.find(key)) {
    if (found->second.chunk) {
      recent_.splice(recent_.begin(), recent_, found->second.place);
      return found->second.chunk;
    }
    loaded_.wait(lock);
  }
  Chunk chunk = make_room(key.size);
  Entry& entry = entries_[key];
  used_ += cost;
  lock.unlock();
  try {
    if (!chunk) chunk = std::make_shared<Scratch>();
    load(*chunk);
    lock.lock();
    if (chunk->capacity() > key.size) make_room(chunk->capacity() - key.size);
    entry.place = recent_.insert(recent_.begin(), key);
  } catch (...) {
    if (!lock) lock.lock();
    entries_.erase(key);
    used_ -= cost;
    loaded_.notify_all();
    throw;
  }
  used_ += chunk->capacity() - key.size;
  entry.chunk = chunk;
  loaded_.notify_all();
  return chunk;
}

ChunkCache::Chunk ChunkCache::find(const ChunkKey& key) {
  std::lock_guard<std::mutex> lock(mutex_);
  const auto found = entries_.find(key);
  if (found == entries_.end() || !found->second.chunk) return nullptr;
  recent_.splice(recent_.begin(), recent_, found->second.place);
  return found->second.chunk;
}

bool ChunkCache::contains(const ChunkKey& key) {
  std::lock_guard<std::mutex> lock(mutex_);
  return entries_.count(key) != 0;
}

void ChunkCache::forget(uint64_t files) {
  std::lock_guard<std::mutex> lock(mutex_);
  recent_.remove_if([&](const ChunkKey& key) {
    if (key.files != files) return false;
    used_ -= entries_[key].chunk->capacity() + kOverhead;
    entries_.erase(key);
    return true;
  });
}

}  // namespace h5feed
