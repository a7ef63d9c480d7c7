#include "io/chunks.h"

#include "runtime/error.h"

namespace h5feed {
namespace {

constexpr int kUsesAhead = 8;

void load(const ChunkRead& chunk, Descriptor& file, Scratch& scratch, std::byte* out) {
  const int64_t address = chunk.key.address, size = chunk.stored_size;
  if (address + size > file.size()) {
    throw ReadError(Fault::truncated, "no data at byte " + std::to_string(address + size - 1));
  }
  std::byte* stored = chunk.filters->empty() ? out : scratch.reserve(size);
  file.read_probing(address, size, stored, *chunk.warmth);
  // Before decoding, so that a changed file is neither cached nor reported as damaged.
  file.check();
  if (stored != out) decode(*chunk.filters, chunk.word, {stored, size}, {out, chunk.key.size});
}

}  // namespace

void read_chunks(const ChunkRead* begin, const ChunkRead* end) {
  ChunkCache& cache = ChunkCache::instance();
  Scratch scratch;
  const ChunkRead* chunk = begin;
  try {
    while (begin < end) {
      const ChunkRead* stop = chunk = begin;
      while (stop < end && stop->key.files == begin->key.files && stop->file == begin->file) ++stop;
      const auto file = begin->files->acquire(begin->file);
      if (begin->warmth->cold()) {
        for (const ChunkRead* each = begin; each < stop; ++each) {
          if (!cache.contains(each->key)) file->prefetch(each->key.address, each->stored_size);
        }
      }
      for (; begin < stop; ++begin) {
        chunk = begin;
        const auto decoded = cache.get(chunk->key, [&](Scratch& out) {
          load(*chunk, *file, scratch, out.reserve(chunk->key.size));
        });
        const Range *ahead = chunk->uses.data(), *const last = ahead + chunk->uses.size();
        for (const Range& use : chunk->uses) {
          for (; ahead < last && ahead - &use < kUsesAhead; ++ahead) {
            __builtin_prefetch(decoded->data() + ahead->offset);
          }
          use.box->copy(decoded->data() + use.offset, use.dst, use.scale, use.size);
        }
      }
      file->check();
    }
  } catch (ReadError& error) {
    error.site = {chunk->file, chunk->array, chunk->read, chunk->number};
    throw;
  }
}

}  // namespace h5feed
