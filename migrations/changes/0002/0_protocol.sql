-- A worker of 0.1 would go on until its next heartbeat. This refuses its very next exchange, so it
-- reconnects, finds the new schema and ends.
update dtpg.leases set epoch = epoch + 1;
