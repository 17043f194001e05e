-- An update that leaves the body as it is. One transaction in four also adds a document.
DECLARE
    chosen int := 1 + floor(random() * documents);
BEGIN
    UPDATE document SET version = version + 1, summary = repeat(md5(n::text), 32), field7 = n WHERE id = chosen;
    IF n % 4 = 0 THEN
        INSERT INTO document VALUES (documents + n, 0, repeat(md5(n::text), 32), repeat(md5(n::text), 256));
    END IF;
END;
