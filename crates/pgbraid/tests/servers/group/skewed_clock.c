/* Preloaded into a server, this moves its clock by SKEW microseconds, which the compiler is given. */
#include <sys/time.h>
#include <time.h>

int gettimeofday(struct timeval *restrict time, void *restrict zone) {
    struct timespec now;
    (void)zone;
    clock_gettime(CLOCK_REALTIME, &now);
    long long microseconds = now.tv_sec * 1000000LL + now.tv_nsec / 1000 + (SKEW);
    time->tv_sec = microseconds / 1000000;
    time->tv_usec = microseconds % 1000000;
    return 0;
}
