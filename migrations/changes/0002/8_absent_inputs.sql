-- Schema 1 stored an input of None as no input, and the code got None for both. No input now means
-- the parameter's default, so what may still run or replay is given the None that it was promised.
-- Microsoft's SDKs keep their own rule.
update dtpg._instances
   set input = coalesce(input, 'null'),
       retry = case when retry -> 'input' = 'null' then retry || '{"input": "null"}' else retry end
 where kind = 'orchestration' and status not in ('completed', 'terminated') and sdk is not true
   and (input is null or retry -> 'input' = 'null');

update dtpg.work_items w
   set input = 'null'
  from dtpg._instances o
 where w.kind = 'activity' and w.input is null and o.key = w.key and o.sdk is not true;
