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

/* Each look takes the record's cache line from the program, so the looks are few. */
static bool record_changed(struct qp *qp)
{
	__be32 record;

	for (uint64_t start = now(); now() - start < SAMPLE_INTERVAL;)
		continue;
	if (process_read(process_of(&qp->object), qp->records + RECORD_SEND, &record, sizeof(record)) ||
	    be32toh(record) == qp->send.posted)
		return false;
	qp->send.posted = be32toh(record);
	return true;
}

/* await_quiet returns when the doorbell record last changed. */
static uint64_t await_quiet(struct qp *qp)
{
	uint64_t changed = now();

	while (now() - changed < QUIET_TIME)
		if (record_changed(qp))
			changed = now();
	return changed;
}

static bool is_near(double value, double expected)
{
	return value > 0.9 * expected && value < 1.1 * expected;
}

/*
 * If either side loses its processor, a burst can only seem slower than it was. A burst does not
 * count unless the queue was full both before and after it.
 */
void meter_run(struct qp *qp)
{
	static uint64_t previous_requests;
	uint64_t executed_before = requests_executed;
	uint64_t published_before = qp->send_cq->published_at;
	uint16_t first = qp->send.next;

	await_quiet(qp);
	requester_run(qp);
	process_read_record(process_of(&qp->object), qp->records + RECORD_SEND, &qp->send.posted);

	uint64_t requests = requests_executed - executed_before;
	uint16_t blocks = qp->send.next - first;
	bool was_full = (uint16_t)qp->send.posted == qp->send.next && is_near(requests, previous_requests);
	bool was_held = qp->send_cq->published_at == published_before;

	previous_requests = requests;
	cq_publish();
	if (requests < SMALLEST_BURST || !was_full || !was_held)
		return;

	uint64_t elapsed = await_quiet(qp) - qp->send_cq->published_at;
	double refilled = (double)(uint16_t)(qp->send.posted - qp->send.next) / blocks;

	if (is_near(refilled, 1) && burst_count < COUNT(bursts))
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
		fprintf(stderr, "mlx5model: nothing was metered: keep %d or more writes or reads in one send queue, "
				"and leave two processors idle\n", SMALLEST_BURST);
		return;
	}
	qsort(bursts, burst_count, sizeof(*bursts), compare);
	fprintf(stderr, "mlx5model: %.1f ns/request at least, %.1f in the median of %zu bursts\n", bursts[0],
		bursts[burst_count / 2], burst_count);
}
