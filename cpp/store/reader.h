// Brings many ranges of a store's files into memory, for any back end. It reads what is cached at
// once, keeps many requests in flight for the rest, and then checks that no file has changed.
#pragma once

#include <vector>

#include "runtime/bytes.h"
#include "runtime/error.h"
#include "store/store.h"

namespace h5feed {

// Where some reads go, and how.
struct Access {
  Store& store;
  Warmth& warmth;
  bool direct;  // whether to read what is not cached past the page cache

  // Whether they will wait for long, on one thread for each request.
  bool slow() const { return store.slow(warmth); }
  // Whether they will wait at all, other than by chance.
  bool waits() const { return direct || store.is_remote() || store.slow(warmth); }
};

struct Request {
  int64_t offset, size;
  Site site;
  std::byte* target = nullptr;  // where its bytes belong, if they are wanted as they are
  const void* first = nullptr;  // the first of the `ranges` that it is for, in its maker's terms
  int64_t ranges = 1;
};

// Ranges, chunks and the heap each have one of these. Its methods may run on several threads at
// once.
class Wanted {
 public:
  virtual ~Wanted() = default;
  // Called once for each file. `may_map` says whether it may take bytes from a mapping instead.
  virtual std::vector<Request> requests(size_t nth, OpenFile& file, bool may_map) = 0;
  // The bytes are in the request's target, if it has one.
  virtual void arrived(const Request& request, const std::byte* bytes, OpenFile& file) = 0;
};

// There is a site for each file that is wanted, and `nth` counts in these.
void read_all(const Access& access, const std::vector<Site>& sites, Wanted& wanted);

// Only checks that the files are unchanged.
void check_all(const Access& access, const std::vector<Site>& sites);

// Reads consecutive bytes of the site's file at once. With no bytes, it only checks the file.
void read_one(Store& store, Site site, int64_t offset = 0, Bytes out = {});

// Like `OpenFile::read`, and tells `warmth` whether it had to wait for the disk.
void read_probing(OpenFile& file, int64_t offset, Bytes out, Warmth& warmth);

// Runs `body`, and has any error say that it concerns this site.
template <class Body>
auto naming(const Site& site, Body body) -> decltype(body()) {
  try {
    return body();
  } catch (ReadError& error) {
    if (error.site.table < 0) error.site = site;
    throw;
  }
}

}  // namespace h5feed
