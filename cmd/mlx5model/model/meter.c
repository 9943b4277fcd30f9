/*
 * Metering any program that keeps a deep queue of writes or reads full, such as perftest.
 *
 * 1. The NIC waits until the program stops posting, because its queue is full.
 * 2. It carries out all the requests, and publishes their completions at one moment.
 * 3. It times how long the program takes to poll them and to fill the queue again.
 *
 * The NIC does nothing in that time but look at the doorbell record now and then, so the time for
 * each request is the program's own. The two need a processor each.
 */
#include <stdio.h>
#include <stdlib.h>

#include "verbs.h"

#define SAMPLE_INTERVAL (2 * MICROSECOND)
#define QUIET_TIME (500 * MICROSECOND)

enum { SMALLEST_BURST = 1024 };

bool metering;

static double bursts[1 << 16]; /* nanoseconds for each request */
static size_t burst_count;

/* await_quiet returns when the doorbell record last changed. */
static uint64_t await_quiet(struct qp *qp)
{
	uint64_t changed = now();

	for (uint64_t sampled = changed; sampled - changed < QUIET_TIME;) {
		uint32_t before = qp->send.posted;

		while (now() - sampled < SAMPLE_INTERVAL)
			continue;
		sampled = now();
		process_read_record(process_of(&qp->object), qp->records + RECORD_SEND, &qp->send.posted);
		if (qp->send.posted != before)
			changed = now();
	}
	return changed;
}

void meter_run(struct qp *qp)
{
	uint64_t executed_before = requests_executed;
	uint16_t first = qp->send.next;

	await_quiet(qp);
	requester_run(qp);
	cq_publish();

	uint64_t start = now();
	uint64_t requests = requests_executed - executed_before;
	uint16_t blocks = qp->send.next - first;

	if (requests < SMALLEST_BURST)
		return;

	uint64_t elapsed = await_quiet(qp) - start;
	double refilled = (double)(uint16_t)(qp->send.posted - qp->send.next) / blocks;

	/* The last burst of a run is short, and so is one in which the program lost its processor. */
	if (refilled > 0.9 && burst_count < COUNT(bursts))
		bursts[burst_count++] = elapsed / (refilled * requests);
}

static int compare(const void *left, const void *right)
{
	double difference = *(const double *)left - *(const double *)right;

	return (difference > 0) - (difference < 0);
}

void meter_report(void)
{
	if (!metering)
		return;
	if (!burst_count) {
		fprintf(stderr, "mlx5model: nothing was metered: keep %d or more writes or reads in one send queue\n",
			SMALLEST_BURST);
		return;
	}
	qsort(bursts, burst_count, sizeof(*bursts), compare);
	fprintf(stderr, "mlx5model: %.1f ns/request at least, %.1f in the median of %zu bursts\n", bursts[0],
		bursts[burst_count / 2], burst_count);
}
