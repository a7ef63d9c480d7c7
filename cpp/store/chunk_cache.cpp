#include "store/chunk_cache.h"

#include "runtime/checkpoint.h"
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
  for (bool is_claimed = false;;) {
    if (Chunk chunk = find_or_claim(key, is_claimed)) return chunk;
    if (is_claimed) return fill(key, load);
    std::unique_lock<std::mutex> lock(mutex_);
    const auto is_settled = [&] {
      const auto found = entries_.find(key);
      return found == entries_.end() || found->second.chunk;
    };
    while (!loaded_.wait_for(lock, kCheckpointInterval, is_settled)) throw_if_cancelled();
  }
}

ChunkCache::Chunk ChunkCache::find_or_claim(const ChunkKey& key, bool& is_claimed) {
  const std::lock_guard<std::mutex> lock(mutex_);
  // Nobody waits for a chunk that is too large to be kept.
  if ((is_claimed = key.size + kOverhead > budget && !entries_.count(key))) return nullptr;
  const auto [found, is_new] = entries_.try_emplace(key);
  is_claimed = is_new;
  if (found->second.chunk) recent_.splice(recent_.begin(), recent_, found->second.place);
  return found->second.chunk;
}

ChunkCache::Chunk ChunkCache::fill(const ChunkKey& key, const std::function<void(Scratch&)>& load) {
  const int64_t cost = key.size + kOverhead;
  std::unique_lock<std::mutex> lock(mutex_);
  const bool is_kept = cost <= budget;
  Chunk chunk = is_kept ? make_room(key.size) : nullptr;
  used_ += is_kept * cost;
  lock.unlock();
  std::exception_ptr error;
  try {
    if (!chunk) chunk = std::make_shared<Scratch>();
    load(*chunk);
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  lock.lock();
  used_ -= is_kept * cost;
  if (is_kept && !error && chunk->capacity() > key.size) make_room(chunk->capacity());
  // The budget may have changed since the claim, in which case two threads can have one.
  const auto claim = entries_.find(key);
  if (claim != entries_.end() && !claim->second.chunk) {
    if (is_kept && !error) {
      claim->second = {chunk, recent_.insert(recent_.begin(), key)};
      used_ += chunk->capacity() + kOverhead;
    } else {
      entries_.erase(claim);
    }
    loaded_.notify_all();
  }
  if (error) std::rethrow_exception(error);
  return chunk;
}

void ChunkCache::release(const ChunkKey& key) {
  const std::lock_guard<std::mutex> lock(mutex_);
  const auto claim = entries_.find(key);
  if (claim != entries_.end() && !claim->second.chunk) entries_.erase(claim);
  loaded_.notify_all();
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
