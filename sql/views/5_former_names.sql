-- A call that was waiting for a migration's locks goes on with the function that it had entered, and
-- schema 1's functions name this table. Without the view they would fail for good, with "does not
-- exist". With it they get the code that means "try again", and the next try runs the new function.
create function dtpg.refuse_outdated_call() returns boolean language plpgsql stable as $$
begin
    raise exception 'dtpg''s schema was migrated while this call waited. Try it again.'
        using errcode = 'serialization_failure', hint = 'If you query dtpg.orchestrations yourself, use dtpg.instances.';
end $$;

create view dtpg.orchestrations as
select * from dtpg._instances where dtpg.refuse_outdated_call() with check option;
