-- Every transaction changes row 0, and one of the other ten.
DECLARE
    other int := 1 + floor(random() * 10);
BEGIN
    UPDATE counter SET total = total + 1, changed_by = n WHERE id = 0;
    UPDATE counter SET total = total + n, changed_by = n WHERE id = other;
END;
