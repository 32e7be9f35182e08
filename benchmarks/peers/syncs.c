/* Preloaded into a process, counts its syncs and makes each take SYNC_DELAY_US longer. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

static atomic_int count;
static int delay_us;
static int (*next_fsync)(int), (*next_fdatasync)(int);

__attribute__((constructor)) static void load(void) {
    const char *setting = getenv("SYNC_DELAY_US");
    delay_us = setting ? atoi(setting) : 0;
    next_fsync = dlsym(RTLD_NEXT, "fsync");
    next_fdatasync = dlsym(RTLD_NEXT, "fdatasync");
}

static int counted(int (*sync)(int), int fd) {
    count++;
    if (delay_us) usleep(delay_us);
    return sync(fd);
}

int fsync(int fd) { return counted(next_fsync, fd); }
int fdatasync(int fd) { return counted(next_fdatasync, fd); }
int syncs_so_far(void) { return count; }
