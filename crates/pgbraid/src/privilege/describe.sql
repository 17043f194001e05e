-- The row `exposure` of exposure.sql as JSON. `obstacle` says why this session cannot act as the owner of `c`.
json_build_object(
  'owner', json_build_object('oid', c.relowner::int8, 'name', pg_get_userbyid(c.relowner)),
  'is_trusted', exposure.are_trusted, 'code', exposure.code, 'family', exposure.oids::int8[], 'fingerprint', exposure.fingerprint,
  'obstacle', CASE
    WHEN exposure.are_trusted OR exposure.code = '[]' THEN NULL
    WHEN EXISTS (SELECT FROM unnest(exposure.owners) other WHERE NOT pg_has_role(other, c.relowner, 'MEMBER')) THEN 'several_owners'
    WHEN c.relrowsecurity AND c.relforcerowsecurity
             AND NOT (SELECT rolbypassrls FROM pg_roles WHERE oid = c.relowner) THEN 'forced_row_security'
        ELSE {obstacle} END)
