// An Ethernet switch between tap devices that delays every frame, since many kernels lack netem.
//
// The arguments are the delay in milliseconds, then the names of the devices to create. The last
// byte of a device's MAC address must be its position among them, from 0. The program prints a
// line once the devices exist, and starts forwarding when its standard input ends.

#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/if_ether.h>
#include <linux/if_tun.h>
#include <linux/virtio_net.h>
#include <net/if.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/queue.h>
#include <time.h>
#include <unistd.h>

// With segmentation offload, one frame holds up to 64 KiB of TCP's segments, whatever the MTU.
struct frame {
  STAILQ_ENTRY(frame) next;
  long long due;
  int source;
  ssize_t length;
  struct {
    struct virtio_net_hdr offloads;
    unsigned char destination[ETH_ALEN], rest[(64 << 10) + ETH_HLEN];
  } wire;
};

// All frames have the same delay, so the first in `delayed` is the next that is due.
static STAILQ_HEAD(, frame) delayed = STAILQ_HEAD_INITIALIZER(delayed), unused = STAILQ_HEAD_INITIALIZER(unused);
static struct pollfd *ports;
static int port_count;

static void fail(const char *what) {
  perror(what);
  exit(1);
}

static long long nanoseconds(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static int create_tap(const char *name) {
  struct ifreq request = {.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR};
  snprintf(request.ifr_name, sizeof request.ifr_name, "%s", name);
  const int tap = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
  if (tap < 0) fail("/dev/net/tun");
  if (ioctl(tap, TUNSETIFF, &request) || ioctl(tap, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4 | TUN_F_TSO6)) fail(name);
  return tap;
}

static void receive(int port, long long delay) {
  struct frame *frame = STAILQ_FIRST(&unused);
  if (frame) STAILQ_REMOVE_HEAD(&unused, next);
  else if (!(frame = malloc(sizeof *frame))) fail("malloc");
  frame->length = read(ports[port].fd, &frame->wire, sizeof frame->wire);
  if (frame->length < 0) fail("reading a frame");
  frame->source = port;
  frame->due = nanoseconds() + delay;
  STAILQ_INSERT_TAIL(&delayed, frame, next);
}

static void forward_first(void) {
  struct frame *frame = STAILQ_FIRST(&delayed);
  const int is_multicast = frame->wire.destination[0] & 1;
  for (int port = 0; port < port_count; port++) {
    if (is_multicast ? port == frame->source : port != frame->wire.destination[ETH_ALEN - 1]) continue;
    if (write(ports[port].fd, &frame->wire, frame->length) < 0) fail("writing a frame");
  }
  STAILQ_REMOVE_HEAD(&delayed, next);
  STAILQ_INSERT_HEAD(&unused, frame, next);
}

int main(int argc, char **argv) {
  if (argc < 4) return fputs("usage: delay_switch MILLISECONDS TAP TAP...\n", stderr), 2;
  const long long delay = atof(argv[1]) * 1e6;
  port_count = argc - 2;
  if (!(ports = calloc(port_count, sizeof *ports))) fail("calloc");
  for (int port = 0; port < port_count; port++) ports[port] = (struct pollfd){create_tap(argv[2 + port]), POLLIN, 0};
  prctl(PR_SET_TIMERSLACK, 1);
  puts("ready");
  fflush(stdout);
  // A device that is down polls as an error, so wait until the caller has set them all up.
  while (getchar() != EOF) continue;

  for (;;) {
    long long wait = 0;
    while (!STAILQ_EMPTY(&delayed) && (wait = STAILQ_FIRST(&delayed)->due - nanoseconds()) <= 0) forward_first();
    const struct timespec timeout = {wait / 1000000000, wait % 1000000000};
    if (ppoll(ports, port_count, STAILQ_EMPTY(&delayed) ? NULL : &timeout, NULL) < 0) fail("ppoll");
    for (int port = 0; port < port_count; port++)
      if (ports[port].revents) receive(port, delay);
  }
}
