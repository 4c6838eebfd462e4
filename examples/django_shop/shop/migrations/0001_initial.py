from django.db import migrations, models


def stock_up(apps, schema_editor):
    apps.get_model("shop", "Product").objects.create(name="tea", stock=10)


class Migration(migrations.Migration):
    initial = True
    operations = (
        migrations.CreateModel(
            "Product",
            [
                ("name", models.CharField(max_length=50, primary_key=True, serialize=False)),
                ("stock", models.PositiveIntegerField()),
            ],
        ),
        migrations.CreateModel(
            "Order",
            [
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("product", models.CharField(max_length=50)),
                ("quantity", models.PositiveIntegerField()),
                ("confirmed", models.BooleanField(default=False)),
            ],
        ),
        migrations.RunPython(stock_up, migrations.RunPython.noop),
    )
