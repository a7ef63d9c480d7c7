#include "http/client.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <condition_variable>
#include <deque>
#include <map>
#include <optional>
#include <system_error>
#include <unordered_map>

#include "http/curl.h"
#include "runtime/checkpoint.h"
#include "runtime/error.h"
#include "runtime/fork.h"
#include "runtime/pool.h"

namespace h5feed {

struct Transfers::Inbox {
  std::mutex mutex;
  std::condition_variable filled;
  std::deque<std::shared_ptr<Transfer>> ended;
  std::atomic<bool> is_closed{false};
};

namespace {

using namespace std::chrono_literals;
using Lock = std::lock_guard<std::mutex>;

// It starts with few connections, and allows one more with each reply. So a small job, or a server
// that answers nothing, is spared a burst of handshakes.
constexpr size_t kFirstConnections = 64, kMostConnections = 384;
constexpr auto kIdleLimit = 10s;
constexpr auto kSweepInterval = 100ms;
constexpr int64_t kLeastProgress = 1024;  // a body that brings fewer bytes in a while has stalled

struct Job {
  std::shared_ptr<Transfer> transfer;
  std::shared_ptr<Transfers::Inbox> inbox;
};

// What the other threads share with the client's.
struct Mailbox {
  std::mutex mutex;
  std::vector<Job> jobs;
  int wake = -1;  // the writing end of a pipe, if the thread is running
};

size_t most_connections() {
  rlimit limit;
  const rlim_t allowed = getrlimit(RLIMIT_NOFILE, &limit) == 0 ? limit.rlim_cur : 256;
  return size_t(std::clamp<rlim_t>(allowed / 4, 1, kMostConnections));
}

// It holds `client_lock` whenever it is in libcurl.
class Client {
 public:
  explicit Client(int woken) : woken_(woken) {
    curl::multi_setopt(multi_, curl::kSocketFunction, &on_socket);
    curl::multi_setopt(multi_, curl::kSocketData, this);
    curl::multi_setopt(multi_, curl::kTimerFunction, &on_timer);
    curl::multi_setopt(multi_, curl::kTimerData, this);
    curl::multi_setopt(multi_, curl::kMostIdleConnections, long(most_));
    curl::multi_setopt(multi_, curl::kMostConnections, long(most_));
  }

  ~Client() {
    for (curl::Easy* easy : spare_) curl::easy_cleanup(easy);
    curl::multi_cleanup(multi_);
    close_private(woken_);
  }

  void run(Mailbox& mailbox, std::unique_lock<std::mutex>& lock) {
    std::vector<pollfd> polled;
    while (collect(mailbox)) {
      start_some();
      polled.assign(1, {woken_, POLLIN, 0});
      for (const auto& [socket, events] : sockets_) polled.push_back({socket, events, 0});
      const auto wait = std::chrono::ceil<std::chrono::milliseconds>(next_event() - Clock::now());
      lock.unlock();
      poll(polled.data(), nfds_t(polled.size()), int(std::max<int64_t>(wait.count(), 0)));
      lock.lock();
      now_ = Clock::now();
      char bytes[256];
      if (polled[0].revents && read(woken_, bytes, sizeof bytes) < 0) continue;
      for (auto each = polled.begin() + 1; each != polled.end(); ++each) {
        if (!each->revents) continue;
        act(each->fd, (each->revents & (POLLIN | POLLHUP) ? curl::kIn : 0) |
                          (each->revents & POLLOUT ? curl::kOut : 0) |
                          (each->revents & (POLLERR | POLLNVAL) ? curl::kError : 0));
      }
      if (timer_ && *timer_ <= now_) timer_.reset(), act(curl::kOnTimeout, 0);
      for (int left; const curl::Message* message = curl::multi_info_read(multi_, &left);) {
        allowed_ = std::min(allowed_ + (message->result == 0), most_);
        end(message->easy, message->result);
      }
      if (now_ >= next_sweep_) sweep();
    }
  }

 private:
  struct Active : Job {
    curl::List* headers = nullptr;
    Clock::time_point progressed;
    int64_t received_then = 0;
    bool is_dropped = false;  // because its body is not wanted
  };

  // Takes the new jobs. Returns false if it is time to leave.
  bool collect(Mailbox& mailbox) {
    const Lock lock(mailbox.mutex);
    for (Job& job : mailbox.jobs) {
      if (job.transfer->not_before <= now_) {
        ready_.push_back(std::move(job));
      } else {
        delayed_.emplace(job.transfer->not_before, std::move(job));
      }
    }
    mailbox.jobs.clear();
    if (!ready_.empty() || !delayed_.empty() || !active_.empty()) last_busy_ = now_;
    if (now_ - last_busy_ < kIdleLimit) return true;
    close_private(std::exchange(mailbox.wake, -1));
    return false;
  }

  Clock::time_point next_event() const {
    Clock::time_point next = active_.empty() ? now_ + 1s : next_sweep_;
    if (!delayed_.empty()) next = std::min(next, delayed_.begin()->first);
    return timer_ ? std::min(next, *timer_) : next;
  }

  void act(int socket, int events) {
    int running;
    curl::multi_socket_action(multi_, socket, events, &running);
  }

  void start_some() {
    // A retry goes first, since its batch is the one that is being waited for.
    while (!delayed_.empty() && delayed_.begin()->first <= now_)
      ready_.push_front(std::move(delayed_.extract(delayed_.begin()).mapped()));
    for (; !ready_.empty() && active_.size() < allowed_; ready_.pop_front()) {
      if (!ready_.front().inbox->is_closed) start(std::move(ready_.front()));
    }
  }

  curl::Easy* take_handle() {
    if (!spare_.empty()) {
      curl::Easy* const easy = spare_.back();
      spare_.pop_back();
      return easy;
    }
    curl::Easy* const easy = curl::easy_init();
    curl::easy_setopt(easy, curl::kNoSignal, 1L);
    curl::easy_setopt(easy, curl::kProtocols, curl::kHttpAndHttps);
    // HTTP/2 would put all requests on one connection, whose speed object stores limit.
    curl::easy_setopt(easy, curl::kHttpVersion, curl::kHttp11);
    curl::easy_setopt(easy, curl::kKeepAlive, 1L);
    curl::easy_setopt(easy, curl::kHideProxyHeaders, 1L);
    curl::easy_setopt(easy, curl::kBufferSize, 256L << 10);
    curl::easy_setopt(easy, curl::kUserAgent, "h5feed");
    // With a folder, libcurl would load the certificates anew for each connection.
    curl::easy_setopt(easy, curl::kCertificateFolder, static_cast<char*>(nullptr));
    curl::easy_setopt(easy, curl::kHeaderFunction, &on_header);
    curl::easy_setopt(easy, curl::kBodyFunction, &on_body);
    curl::easy_setopt(easy, curl::kOpenSocketFunction, &open_socket);
    curl::easy_setopt(easy, curl::kCloseSocketFunction, &close_socket);
    return easy;
  }

  void start(Job job) {
    curl::Easy* const easy = take_handle();
    Active& active = active_[easy];
    static_cast<Job&>(active) = std::move(job), active.progressed = Clock::now();
    Transfer& transfer = *active.transfer;
    if (transfer.latest_address) {
      const Lock lock(fork_lock());
      transfer.address = *transfer.latest_address;
    }
    const auto add = [&](const std::string& line) {
      active.headers = curl::slist_append(active.headers, line.c_str());
    };
    add("Accept-Encoding: identity");
    for (const std::string& line : transfer.address->headers) add(line);
    if (!transfer.if_match.empty()) add("If-Match: " + transfer.if_match);
    if (transfer.kind == Transfer::Kind::range) {
      add("Range: bytes=" + std::to_string(transfer.offset) + "-" +
          std::to_string(transfer.offset + transfer.size - 1));
    }
    curl::easy_setopt(easy, transfer.kind == Transfer::Kind::head ? curl::kNoBody : curl::kGet, 1L);
    curl::easy_setopt(easy, curl::kUrl, transfer.address->url.c_str());
    curl::easy_setopt(easy, curl::kCertificateFile, transfer.address->certificates.c_str());
    curl::easy_setopt(easy, curl::kHeaders, active.headers);
    curl::easy_setopt(easy, curl::kHeaderData, &active);
    curl::easy_setopt(easy, curl::kBodyData, &active);
    curl::multi_add_handle(multi_, easy);
  }

  void end(curl::Easy* easy, int failure) {
    Active& active = active_.at(easy);
    Reply& reply = active.transfer->reply;
    reply.failure = active.is_dropped ? 0 : failure;
    char* location = nullptr;
    curl::easy_getinfo(easy, curl::kRedirectUrl, &location);
    if (location) reply.location = location;
    curl::easy_getinfo(easy, curl::kRetryAfter, &reply.retry_after);
    curl::multi_remove_handle(multi_, easy);
    curl::slist_free_all(active.headers);
    {
      const Lock lock(active.inbox->mutex);
      active.inbox->ended.push_back(std::move(active.transfer));
    }
    active.inbox->filled.notify_one();
    active_.erase(easy), spare_.push_back(easy);
  }

  // Ends the transfers that have stalled, or that nobody waits for.
  void sweep() {
    next_sweep_ = now_ + kSweepInterval;
    std::vector<curl::Easy*> ending;
    for (auto& [easy, active] : active_) {
      const int64_t received = active.transfer->reply.received;
      if (received - active.received_then >= kLeastProgress)
        active.received_then = received, active.progressed = now_;
      if (active.inbox->is_closed || now_ - active.progressed > active.transfer->longest_stall)
        ending.push_back(easy);
    }
    for (curl::Easy* easy : ending) end(easy, curl::kTimedOut);
  }

  static size_t on_header(const char* line, size_t, size_t size, Active* active) {
    active->transfer->reply.add_header({line, size});
    return size;
  }

  static size_t on_body(const char* bytes, size_t, size_t size, Active* active) {
    const Lock lock(active->inbox->mutex);
    if (active->inbox->is_closed || active->transfer->add_body(bytes, int64_t(size))) return size;
    active->is_dropped = true;
    return 0;
  }

  static int on_socket(curl::Easy*, int socket, int what, Client* self, void*) {
    if (what == curl::kRemove) return self->sockets_.erase(socket), 0;
    self->sockets_[socket] =
        short((what & curl::kIn ? POLLIN : 0) | (what & curl::kOut ? POLLOUT : 0));
    return 0;
  }

  static int on_timer(curl::Multi*, long milliseconds, Client* self) {
    self->timer_.reset();
    if (milliseconds >= 0) self->timer_ = Clock::now() + std::chrono::milliseconds(milliseconds);
    return 0;
  }

  static int open_socket(void*, int, const curl::SocketKind* kind) {
    const int opened = socket(kind->family, kind->type, kind->protocol);
    if (opened >= 0) make_private(opened);
    return opened;
  }

  static int close_socket(void*, int socket) { return close_private(socket), 0; }

  const int woken_;
  const size_t most_ = most_connections();
  size_t allowed_ = std::min(kFirstConnections, most_);
  curl::Multi* const multi_ = curl::multi_init();
  std::vector<curl::Easy*> spare_;
  std::unordered_map<curl::Easy*, Active> active_;
  std::deque<Job> ready_;
  std::multimap<Clock::time_point, Job> delayed_;
  std::unordered_map<int, short> sockets_;
  std::optional<Clock::time_point> timer_;
  Clock::time_point now_ = Clock::now(), last_busy_ = now_, next_sweep_ = now_;
};

// The mailbox is locked, and has no thread.
void start_client(Mailbox& mailbox) {
  int ends[2];
  if (pipe(ends) != 0) throw ReadError(Fault::system, "pipe", errno);
  fcntl(ends[1], F_SETFL, O_NONBLOCK);
  try {
    start_thread([&mailbox, woken = ends[0], wake = ends[1]] {
      std::unique_lock<std::mutex> lock(client_lock());
      make_private(woken), make_private(wake);
      Client(woken).run(mailbox, lock);
    });
  } catch (const std::system_error& error) {
    close(ends[0]), close(ends[1]);
    throw ReadError(Fault::system, "starting a thread", error.code().value());
  }
  mailbox.wake = ends[1];
}

}  // namespace

void load_curl(const std::string& path) {
  curl::load(Library(path));
  // The thread must stay out of the TLS library while that shuts down.
  [[maybe_unused]] static const int registered = std::atexit([] { client_lock().lock(); });
}

const char* describe_failure(int failure) { return curl::easy_strerror(failure); }

Transfers::Transfers() : inbox_(std::make_shared<Inbox>()) {}

Transfers::~Transfers() {
  const Lock lock(inbox_->mutex);
  inbox_->is_closed = true;
}

void Transfers::start(std::shared_ptr<Transfer> transfer) {
  transfer->reply = {};
  Mailbox& mailbox = process_local<Mailbox>();
  const Lock lock(mailbox.mutex);
  if (mailbox.wake < 0) start_client(mailbox);
  mailbox.jobs.push_back({std::move(transfer), inbox_});
  if (mailbox.jobs.size() == 1 && write(mailbox.wake, "", 1) < 0) return;  // it is awake already
}

std::shared_ptr<Transfer> Transfers::next() {
  for (;;) {
    if (Clock::now() - last_checkpoint_ >= kCheckpointInterval) {
      checkpoint();
      last_checkpoint_ = Clock::now();
    }
    std::unique_lock<std::mutex> lock(inbox_->mutex);
    if (!inbox_->filled.wait_for(lock, kCheckpointInterval, [&] { return !inbox_->ended.empty(); }))
      continue;
    std::shared_ptr<Transfer> transfer = std::move(inbox_->ended.front());
    inbox_->ended.pop_front();
    return transfer;
  }
}

}  // namespace h5feed
