#include "store/direct.h"

#ifdef __linux__

#include <linux/aio_abi.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <deque>

#include "runtime/fork.h"
#include "runtime/overlap.h"
#include "store/descriptor.h"

namespace h5feed {
namespace {

constexpr size_t kMostInFlight = 128, kMostChannels = 8, kThreadsInPlace = 32;
// The disk starts on so many while the next are being listed.
constexpr size_t kSubmittedTogether = 32;
constexpr int64_t kRingBytes = 4 << 20, kHugePage = 2 << 20;

// What a queue borrows. A process keeps its channels for good, because closing one takes long.
struct Channel {
  aio_context_t context = 0;  // 0 where the system refuses one
  std::byte* ring;

  Channel() {
    void* all = mmap(nullptr, kRingBytes + kHugePage, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (all == MAP_FAILED) throw std::bad_alloc();
    ring = static_cast<std::byte*>(all) + (-uintptr_t(all) & (kHugePage - 1));
    // On older kernels, a fork during a read could give the bytes to the child.
    madvise(ring, kRingBytes, MADV_DONTFORK);
    madvise(ring, kRingBytes, MADV_HUGEPAGE);
    if (syscall(SYS_io_setup, kMostInFlight, &context) != 0) context = 0;
  }
};

struct Channels {
  std::mutex mutex;
  std::condition_variable freed;
  std::vector<Channel> free;
  size_t count = 0;

  Channel take() {
    std::unique_lock<std::mutex> lock(mutex);
    freed.wait(lock, [&] { return !free.empty() || count < kMostChannels; });
    if (free.empty()) free.emplace_back(), ++count;
    const Channel channel = free.back();
    free.pop_back();
    return channel;
  }

  void give_back(const Channel& channel) {
    const std::lock_guard<std::mutex> lock(mutex);
    free.push_back(channel);
    freed.notify_one();
  }
};

class DirectQueue final : public Queue {
 public:
  ~DirectQueue() override {
    while (in_flight_ > 0) reap();
    process_local<Channels>().give_back(channel_);
  }

  bool start(OpenFile& opened, int64_t offset, int64_t size, std::byte*, size_t tag) override {
    auto& file = static_cast<Descriptor&>(opened);
    const int64_t unit = std::max<int64_t>(file.alignment(), 512), lead = offset % unit;
    const int64_t length = (lead + size + unit - 1) / unit * unit, place = room_for(length, unit);
    if (place < 0) return false;
    Read& read = reads_.emplace_back(Read{{}, &file, place, place + length, lead, size, tag});
    read.call.aio_data = uintptr_t(&read);
    read.call.aio_lio_opcode = IOCB_CMD_PREAD, read.call.aio_fildes = uint32_t(file.direct_fd());
    read.call.aio_buf = uintptr_t(channel_.ring + place), read.call.aio_nbytes = uint64_t(length);
    read.call.aio_offset = offset - lead;
    unsent_.push_back(&read.call), ++unreturned_;
    if (channel_.context && unsent_.size() == kSubmittedTogether) submit();
    return true;
  }

  Arrival next() override {
    // Each submission costs the same, so they are few unless the disk is running out of work.
    if (arrived_.empty() || in_flight_ < unsent_.size() * 2) submit();
    while (arrived_.empty()) reap();
    Read& read = *arrived_.front();
    arrived_.pop_front(), read.is_returned = true, --unreturned_;
    if (read.result == -EINVAL) read.file->refuse_direct();  // it needs some other alignment
    if (read.result < read.lead + read.size) return {read.tag, nullptr};
    traffic.bytes += read.size, traffic.direct_bytes += read.size;
    return {read.tag, channel_.ring + read.place + read.lead};
  }

 private:
  struct Read {
    iocb call;
    Descriptor* file;
    int64_t place, end;  // in the ring
    int64_t lead, size;  // the unwanted bytes at its start, and the wanted ones
    size_t tag;
    int64_t result = 0;
    bool is_returned = false;
  };

  static Read& read_of(uint64_t data) { return *reinterpret_cast<Read*>(data); }

  // A place in the ring, or -1.
  int64_t room_for(int64_t length, int64_t unit) {
    while (!reads_.empty() && reads_.front().is_returned) reads_.pop_front();
    if (reads_.empty()) return 0;
    if (unreturned_ == kMostInFlight) return -1;
    const int64_t oldest = reads_.front().place,
                  place = (reads_.back().end + unit - 1) / unit * unit;
    if (reads_.back().place < oldest) return place + length <= oldest ? place : -1;
    return place + length <= kRingBytes ? place : length <= oldest ? 0 : -1;
  }

  void submit() {
    size_t sent = 0;
    while (channel_.context && sent < unsent_.size()) {
      const long count =
          syscall(SYS_io_submit, channel_.context, unsent_.size() - sent, unsent_.data() + sent);
      if (count <= 0) break;
      sent += size_t(count), in_flight_ += size_t(count);
    }
    overlap(unsent_.size() - sent, kThreadsInPlace, [&](size_t i) {
      const iocb& call = *unsent_[sent + i];
      const ssize_t got = pread(int(call.aio_fildes), reinterpret_cast<void*>(call.aio_buf),
                                call.aio_nbytes, call.aio_offset);
      read_of(call.aio_data).result = got < 0 ? -errno : got;
    });
    for (; sent < unsent_.size(); ++sent) arrived_.push_back(&read_of(unsent_[sent]->aio_data));
    unsent_.clear();
  }

  void reap() {
    io_event events[kMostInFlight];
    // Being woken for every small read would cost as much as making it.
    const size_t least = (in_flight_ + 7) / 8;
    const long count =
        syscall(SYS_io_getevents, channel_.context, least, kMostInFlight, events, nullptr);
    for (long i = 0; i < count; ++i, --in_flight_) {
      arrived_.emplace_back(&read_of(events[i].data))->result = events[i].res;
    }
  }

  const Channel channel_ = process_local<Channels>().take();
  std::deque<Read> reads_;  // in the order of their places in the ring
  std::vector<iocb*> unsent_;
  std::deque<Read*> arrived_;
  size_t in_flight_ = 0, unreturned_ = 0;
};

}  // namespace

std::unique_ptr<Queue> make_direct_queue() { return std::make_unique<DirectQueue>(); }

}  // namespace h5feed

#else

std::unique_ptr<h5feed::Queue> h5feed::make_direct_queue() { return nullptr; }

#endif
