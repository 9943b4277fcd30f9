#include "verbs.h"
bool metering;
void meter_run(struct qp *qp) { requester_run(qp); }
void meter_report(void) {}
